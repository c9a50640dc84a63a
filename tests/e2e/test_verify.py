"""`lockstep verify` passes on a sound build, and fails on one that sums in another order."""

import copy
import re

import checkpoints
import pytest

CONDITIONS = ["batched", "in a crowd", "arrival order", "chunked prefill", "prefill for decode"]
CONDITIONS += ["shared prefixes", "preemption", "restart", "page size", "portable kernels"]
CONDITIONS += ["masks, resumed", "rescored", "masks, rescored"]


def table(done):
    """Each condition's result."""
    rows = (re.split(r"  +", line) for line in done.stdout.splitlines()[1:])
    return {row[0]: row[1] for row in rows if len(row) == 3}


def by_size(sizes, *prefixes):
    return [f"{prefix}{size} ranks" for prefix in prefixes for size in sizes]


def variant(lockstep, name):
    program = copy.copy(lockstep)
    program.path = lockstep.build / "testbin" / name
    return program


@pytest.mark.parametrize(
    ("name", "flags", "sizes"),
    [
        pytest.param("llama-9-heads", ["--quick"], [2, 3, 4, 8], id="every size"),
        pytest.param("llama-9-heads", ["--quick", "--ngram"], [8], id="quick with speculation"),
        pytest.param("llama-tied", ["--dtype", "bfloat16"], [3], id="full", marks=pytest.mark.slow),
        pytest.param("qwen3-alternating", ["--quick"], [2], id="two cache groups"),
        pytest.param(
            "gpt2",
            ["--quick", "--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", 64],
            [2],
            id="dummy weights, short context",
        ),
    ],
)
def test_every_condition_gives_the_same_bits(lockstep, checkpoint, name, flags, sizes):
    done = lockstep.run("verify", checkpoint(name), "--tp", ",".join(map(str, sizes)), *flags)
    rows = table(done)
    assert rows.pop("1 rank") == rows.pop("masks") == "baseline"
    if "--quick" in flags and "--ngram" not in flags:
        assert int(re.search(r"in (\d+) steps$", done.stdout)[1]) <= 150
    else:
        assert rows.pop("rejection") == "baseline"
        speculation = by_size(sizes, "n-grams, ", "rejection, ")
        assert rows.keys() >= {"n-grams", "rejection, alone", *speculation}
    assert set(rows.values()) == {"same"}
    assert rows.keys() >= {*CONDITIONS, *by_size(sizes, "", "masks, ")}
    assert ("graphs or eager" if lockstep.device == "cuda" else "threads") in rows
    assert ("on prompts of up to 64" in done.stdout) == (
        lockstep.device == "cpu" and 64 not in flags
    )
    assert ("recovery" in rows) == ("fair shares" in rows) == ("--quick" not in flags)


@pytest.mark.parametrize(
    ("window", "page"),
    [
        pytest.param(200, 64, id="no probe crosses a page"),
        pytest.param(2, 1, id="the window frees what a probe takes"),
    ],
)
def test_preemption_occurs_where_the_probes_alone_would_fit(lockstep, tmp_path, window, page):
    tiny = checkpoints.Variant("mistral", layers=1, hidden=32, heads=1, kv_heads=1, vocab=600)
    model = checkpoints.write(checkpoints.changed(tiny, sliding_window=window), tmp_path)
    flags = ["--quick", "--tp", 1, "--block-size", page]
    assert table(lockstep.run("verify", model, *flags))["preemption"] == "same"


@pytest.mark.slow
def test_cache_groups_work_with_a_draft_model_and_recovery(lockstep, tmp_path):
    small = checkpoints.Variant(hidden=32, heads=2, kv_heads=2, ffn=128, vocab=600, positions=420)
    model = checkpoints.write(checkpoints.with_windowed_layers(small, 40), tmp_path)
    rows = table(lockstep.run("verify", model, "--draft-model", model, "--tp", 2))
    assert rows.pop("1 rank") == rows.pop("masks") == rows.pop("rejection") == "baseline"
    assert set(rows.values()) == {"same"}
    assert rows.keys() >= {*CONDITIONS, "recovery", "drafts, resumed", "rejection, resumed"}


def test_recurrent_states_are_copied_dropped_and_rolled_back(lockstep, tmp_path):
    model = checkpoints.write(checkpoints.TINY_RECURRENT, tmp_path)
    rows = table(lockstep.run("verify", model, "--draft-model", model, "--quick", "--tp", "1,2"))
    assert rows.pop("1 rank") == rows.pop("masks") == rows.pop("rejection") == "baseline"
    assert set(rows.values()) == {"same"}
    on_ranks = by_size([2], "hits, ", "forks, ", "preemption, ", "draft, ", "n-grams, ")
    assert rows.keys() >= {*CONDITIONS, "forks", *on_ranks}


@pytest.mark.parametrize("weights", ["auto", "dummy"])
def test_the_workers_sleep_and_read_their_weights_again(lockstep, checkpoint, weights):
    flags = ["--quick", "--tp", "1,3", "--enable-weight-updates", "--load-format", weights]
    rows = table(lockstep.run("verify", checkpoint("llama-9-heads"), *flags))
    for size in "1 rank", "3 ranks":
        assert rows[f"sleep, {size}"] == "same"
        assert rows[f"update, {size}"] == ("skipped" if weights == "dummy" else "same")


@pytest.mark.slow
def test_a_model_that_drafts_for_itself_is_right_always_sometimes_and_never(lockstep, tmp_path):
    small = checkpoints.Variant(hidden=64, heads=4, ffn=256, vocab=600, positions=420)
    model = checkpoints.write(small, tmp_path)
    done = lockstep.run("verify", model, "--draft-model", model, "--tp", "1,2,4")
    rows = table(done)
    assert rows.pop("1 rank") == rows.pop("masks") == rows.pop("rejection") == "baseline"
    assert set(rows.values()) == {"same"}
    assert rows.keys() >= {"drafts in chunks", "drafts, resumed", "rejection, resumed"}
    hits = r"K = 1 to 8; drafts right: (\d+) of \1, [1-9]\d* of \d+, 0 of [1-9]"
    for name in "draft model", "n-grams", *by_size([2, 4], "draft, ", "n-grams, "):
        assert re.search(f"^{name} +same +{hits}", done.stdout, re.MULTILINE)


@pytest.mark.cpu
@pytest.mark.slow
def test_another_order_of_summation_fails(lockstep, checkpoint):
    wrong = variant(lockstep, "lockstep-wrong-order")
    done = wrong.run("verify", checkpoint("llama"), "--quick", "--tp", "1,4", status=1)
    assert table(done)["4 ranks"] == "DIFFERENT"
    assert table(done)["batched"] == "same"
    assert re.search(r"4 ranks: request '.+', (output|prompt) token \d+", done.stderr)


@pytest.mark.cpu
@pytest.mark.slow
def test_graphs_are_compared_with_eager_steps(lockstep, checkpoint):
    gpu = variant(lockstep, "lockstep-simulated-gpu")
    model = checkpoint("llama")
    done = gpu.run(
        "verify", model, "--draft-model", model, "--device", "cuda", "--quick", "--tp", 1
    )
    rows = table(done)
    for name in "drafts, portable", "rejection, alone":
        assert re.search(f"^{name} +same .* steps as graphs$", done.stdout, re.MULTILINE)
    assert (rows["graphs or eager"], rows["other ranks"]) == ("same", "skipped")


@pytest.mark.cpu
@pytest.mark.slow
def test_the_baseline_is_the_smallest_size_that_fits(lockstep, tmp_path):
    gpu = variant(lockstep, "lockstep-simulated-gpu")
    wide_head = checkpoints.Variant(layers=1, heads=2, ffn=64, hidden=16, vocab=200_000)
    checkpoints.write_json(tmp_path / "config.json", checkpoints.make_config(wide_head))
    flags = ["--device", "cuda", "--load-format", "dummy", "--quick", "--max-model-len", 64]
    flags += ["--tp", "1,4,8", "--gpu-memory-utilization", 0.17]
    flags += ["--ngram", "--accept", "match", "--num-speculative-tokens", 1]
    done = gpu.run("verify", tmp_path, *flags, env={"SIMULATED_GPUS": 8})
    assert re.search("skipping --tp 1.*it fits with --tp 4", done.stderr)
    assert [table(done)[f"{n} ranks"] for n in (4, 8)] == ["baseline", "same"]
