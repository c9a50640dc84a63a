"""`lockstep bench` reports what it ran. No test here depends on how fast that was."""

import json

import checkpoints
import pytest

LENGTHS = [(20, 5), (1, 30), (100, 1)]


@pytest.fixture(scope="module")
def run(lockstep, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    lines = ["\ufeffprompt_tokens\toutput_tokens", *(f"{a}\t{b}" for a, b in LENGTHS)]
    (folder / "w.tsv").write_text("\r\n".join(lines))
    flags = [
        "--rows",
        "decode:1x40,decode:5x100,prefill:600,prefill:64,decode:1x5000",
        "--breakdown",
    ]
    flags += ["--workload", folder / "w.tsv", "--output", folder / "b.json"]
    done = lockstep.run("bench", checkpoint("llama"), *flags)
    return done.stdout, json.loads((folder / "b.json").read_text())


def test_each_row_is_timed_or_left_out(run):
    text, report = run
    *timed, too_long = report["rows"]
    assert [row["name"] for row in timed] == [
        "decode:1x40",
        "decode:5x100",
        "prefill:600",
        "prefill:64",
    ]
    for row, tokens in zip(timed, [1, 5, 600, 64], strict=True):
        assert 0 < row["fastest"] <= row["seconds"] <= row["slowest"]
        assert row["tokens_per_second"] == pytest.approx(tokens / row["seconds"], rel=1e-4)
        assert sum(op["flops"] for op in row["operations"]) > 0
    assert too_long["left_out"] == "the context is at most 2048"
    assert "decode, 5 at 100" in text


def test_bandwidth_counts_the_cache(run):
    _, report = run
    small, large = report["rows"][:2]
    shape = checkpoints.VARIANTS["llama"]
    width = 4 if report["dtype"] == "float32" else 2
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * width
    assert large["bytes"] - small["bytes"] == pytest.approx((500 - 40) * token_bytes, rel=1e-4)
    share = large["bytes"] / large["seconds"] / report["read_bytes_per_second"]
    assert large["bandwidth_share"] == pytest.approx(share, rel=1e-4)


def test_the_workload_runs_to_its_lengths(run):
    workload = run[1]["workload"]
    counts = [workload[key] for key in ("requests", "prompt_tokens", "output_tokens", "steps")]
    assert counts == [3, 121, 36, 30]
    assert 0 <= workload["device_idle_share"] < 1


def test_one_share_of_several_ranks_reads_less(lockstep, checkpoint, run):
    flags = ["--rows", "decode:1x40", "--share-of-ranks", 2, "--output", "-"]
    report = json.loads(lockstep.run("bench", checkpoint("llama"), *flags).stdout)
    assert report["rows"][0]["bytes"] < run[1]["rows"][0]["bytes"]


@pytest.mark.parametrize("rows", ["decode:8", "prefill:0", "decode:1x2,", "both"])
def test_bad_rows_are_refused(lockstep, checkpoint, rows):
    assert "--rows" in lockstep.run("bench", checkpoint("llama"), "--rows", rows, status=2).stderr


HEADING = "prompt_tokens{0}output_tokens"
# name: a table whose one request has 1,200 tokens of prompt and 7 of output, and those scored
TABLES = {
    "thousands": ("1,200\t7", 0),
    "thousands in CSV": (HEADING.format(",") + '\n"1,200",7\n,\n', 0),
    "aligned": ("# " + HEADING.format("  ") + "\n1200\t\t7\t\t0", 1199),
    "data frame": (",output_tokens,Prompt_Tokens,prompt_logprobs\n0,7,1200,1.0", 1199),
    "other columns": ("id;" + HEADING.format(";") + ";count\n5;1200;7;3", 0),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_workload_is_read_as_people_type_it(lockstep, tmp_path, name):
    text, scored = TABLES[name]
    model = checkpoints.write(checkpoints.Variant(layers=1, heads=2, ffn=64, vocab=300), tmp_path)
    done = lockstep.run("bench", model, "--workload", "-", "--output", "-", input=text)
    workload = json.loads(done.stdout)["workload"]
    counts = [workload.get(f"{key}_tokens", 0) for key in ("prompt", "output", "scored")]
    assert counts == [1200, 7, scored]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3\t4\n5\t1.5", "not '1.5'"),
        ("3\t4\n1.200\t7", "not '1.200'"),
        ("3\t4\n1 200\t7", "not '1 200'"),
        ("3\t4\n12,00\t7", "not '12,00'"),
        ("3\t4\n1,200", "not separated as the first"),
        ("3,4\n1,200,7", "1,200 could be one number or two"),
        ("3 4\n1 200 7", "1 200 could be one number or two"),
        ("3,4\n7,1,020", "not '020'"),
        ("3,4\n7,,5", "output_tokens must be"),
        ("3;4\n7;5;1;2", "4 columns"),
    ],
)
def test_a_bad_workload_names_its_line(lockstep, checkpoint, text, cause):
    done = lockstep.run("bench", checkpoint("llama"), "--workload", "-", input=text, status=1)
    assert "line 2: " in done.stderr and cause in done.stderr


def test_earlier_figures_are_not_replaced_unasked(lockstep, checkpoint, tmp_path):
    out = tmp_path / "b.json"
    out.write_text("earlier")
    command = ["bench", checkpoint("llama"), "--rows", "prefill:1", "--output", out]
    assert "--overwrite" in lockstep.run(*command, status=1).stderr
    assert out.read_text() == "earlier"
    lockstep.run(*command, "--overwrite")
    assert json.loads(out.read_text())["ranks"] == 1
