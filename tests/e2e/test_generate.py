"""`lockstep generate`: prompts, batch files, and what happens to the output."""

import json
import resource
import signal
import struct
import subprocess

import checkpoints
import pytest
from tokenizers import Tokenizer

VOCAB, CONTEXT = 4500, 300
GOOD = '{"id": "good", "prompt": "Hello", "max_tokens": 3, "temperature": 0, "seed": 1}'

# name, the line, a part of its error
BAD_LINES = [
    ("not JSON", "Hello", "invalid JSON"),
    ("cut short", '{"prompt": "a"', "on one line"),
    ("not an object", "[1, 2]", "JSON object"),
    ("Latin-1", '{"prompt": "caf\udce9"}', "UTF-8"),
    ("nested deeply", '{"prompt": ' + "[" * 100000, "depth"),
    ("too long", '{"prompt": "' + "a" * (17 << 20) + '"}', "16 MiB"),
    ("field twice", '{"prompt": "a", "n": 1, "n": 2}', "duplicate"),
    ("no prompt", "{}", "prompt is missing"),
    ("empty prompt", '{"prompt": ""}', "prompt is empty"),
    ("list of prompts", '{"prompt": ["a", "b"]}', "token id"),
    ("negative id", '{"prompt": [-1]}', "token id -1"),
    ("id past the vocabulary", f'{{"prompt": [{VOCAB}]}}', f"token id {VOCAB}"),
    ("id past 32 bits", '{"prompt": [4294967297]}', "4294967297"),
    ("bad stop id", '{"prompt": "a", "stop_token_ids": [-1]}', "stop_token_ids"),
    ("bad bias key", '{"prompt": "a", "logit_bias": {"the": 1}}', "logit_bias"),
    ("unknown field", '{"prompt": "a", "temprature": 1}', "'temprature'"),
    ("another's name", '{"prompt": "a", "max_new_tokens": 1}', "use max_tokens"),
    ("unsupported", '{"prompt": "a", "best_of": 2}', "best_of is not supported"),
    ("number as text", '{"prompt": "a", "max_tokens": "3"}', "max_tokens must be an integer"),
    ("fraction", '{"prompt": "a", "max_tokens": 2.5}', "max_tokens must be an integer"),
    ("top_p above 1", '{"prompt": "a", "top_p": 1.01}', "top_p"),
    ("past float32", '{"prompt": "a", "temperature": 1e300}', "temperature"),
    ("no choices", '{"prompt": "a", "n": 0}', "n must be"),
    ("empty stop", '{"prompt": "a", "stop": [""]}', "stop"),
    ("huge seed", '{"prompt": "a", "seed": 18446744073709551616}', "64 bits"),
    ("past the context", f'{{"prompt": [1, 2], "max_tokens": {CONTEXT}}}', f"is {CONTEXT}"),
    ("no room for output", json.dumps({"prompt": [1] * CONTEXT}), "leaves none"),
]

NULLABLE = ["id", "temperature", "top_p", "top_k", "stop", "stop_token_ids", "seed", "n"]
NULLABLE += ["max_tokens", "logprobs", "prompt_logprobs", "logit_bias", "ignore_eos", "suffix"]
FLAGS = ["--max-tokens", 5, "--temperature", 0, "--seed", 9, "--max-model-len", CONTEXT]
REQUESTS = {
    "slow first": {"prompt": "Hello", "max_tokens": 60, "ignore_eos": True},
    "plain": {"prompt": "Hello"},
    "nulls": {"prompt": "Hello"} | dict.fromkeys(NULLABLE),
    "harmless": {"prompt": "Hello", "model": "m", "user": "u", "stream": False, "best_of": 1.0},
    "whole float": {"prompt": "Hello", "max_tokens": 5.0},
    "ids": {"prompt": list(b"Hi")},
    "odd id": {"id": 'a"\n\u2028\0é', "prompt": "nul \0 and \u2028"},
    "large seed": {"prompt": "Hello", "seed": 2**63 - 1},
    "choices": {"prompt": "Hello", "n": 3, "temperature": 1},
    "score only": {"prompt": "Hello there", "max_tokens": 0, "prompt_logprobs": 2},
}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")


def parse(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def results(lockstep, model):
    """The result lines of each of REQUESTS."""
    lines = iter(lockstep.generate(model, REQUESTS.values(), *FLAGS))
    found = {name: [next(lines) for _ in range(r.get("n") or 1)] for name, r in REQUESTS.items()}
    assert not list(lines)
    return found


def test_results_keep_the_order_of_the_input(results):
    expected = [r.get("id") or line for line, r in enumerate(REQUESTS.values(), 1)]
    assert [lines[0]["id"] for lines in results.values()] == expected


def test_flags_are_defaults_that_a_line_overrides(results):
    plain, slow = results["plain"][0], results["slow first"][0]
    assert (len(plain["token_ids"]), plain["seed"], plain["finish_reason"]) == (5, 9, "length")
    assert len(slow["token_ids"]) == 60
    assert results["large seed"][0]["seed"] == 2**63 - 1


@pytest.mark.parametrize("name", ["nulls", "harmless", "whole float"])
def test_fields_that_ask_for_nothing_change_nothing(results, name):
    assert results[name][0] | {"id": 0} == results["plain"][0] | {"id": 0}


def test_text_and_ids_agree_with_the_tokenizers_library(results, model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for name, request in REQUESTS.items():
        prompt = request["prompt"]
        ids = tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        for result in results[name]:
            assert result["prompt_token_ids"] == ids, name
            assert result["text"] == tokenizer.decode(result["token_ids"]), name


def test_logprobs_are_the_doubles_that_equal_floats(results):
    values = results["slow first"][0]["logprobs"]
    assert list(struct.unpack("60f", struct.pack("60f", *values))) == values


def test_each_choice_has_a_line(results):
    assert [line["index"] for line in results["choices"]] == [0, 1, 2]
    assert len({tuple(line["token_ids"]) for line in results["choices"]}) == 3


def test_no_output_budget_only_scores(results):
    (result,) = results["score only"]
    assert (result["text"], result["token_ids"], result["logprobs"]) == ("", [], [])
    assert result["prompt_logprobs"][0] is None
    assert len(result["prompt_logprobs"]) == len(result["prompt_token_ids"])
    assert all(len(top) == 2 for top in result["prompt_top_logprobs"][1:])


def test_a_prompt_streams_its_text_and_logs_elsewhere(lockstep, model, results):
    done = lockstep.run("generate", model, "Hello", *FLAGS)
    assert done.stdout == results["plain"][0]["text"] + "\n"
    assert "seed 9" in done.stderr


def test_bad_lines_are_named_and_the_others_run(lockstep, model, tmp_path):
    batch = tmp_path / "in.jsonl"
    text = "".join(f"{GOOD}\n{line}\n" for _, line, _ in BAD_LINES) + GOOD
    batch.write_bytes(text.encode(errors="surrogateescape"))
    done = lockstep.run("generate", model, "--input", batch, "--max-model-len", CONTEXT, status=1)
    lines = parse(done.stdout)
    assert lines[::2] == [lines[0]] * (len(BAD_LINES) + 1)
    assert len(lines[0]["token_ids"]) == 3
    for i, ((name, _, cause), line) in enumerate(zip(BAD_LINES, lines[1::2], strict=True)):
        assert line.keys() == {"id", "error"}, name
        assert line["error"].startswith(f"line {2 * i + 2}: "), name
        assert cause in line["error"], name
    assert lines[1]["id"] is None  # Its line number could be another request's id.
    assert f"{len(BAD_LINES)} of {len(lines)} requests failed" in done.stderr


def test_files_work_as_people_save_them(lockstep, model, tmp_path):
    line = '{"prompt": "Hello"}'
    batch = tmp_path / "in.jsonl"
    batch.write_bytes(f"\ufeff{line}\r\n\r\n \t\n  {line} \r\ufeff{line}\n{line}".encode())
    lines = parse(lockstep.run("generate", model, "--input", batch, *FLAGS).stdout)
    assert [line.pop("id") for line in lines] == [1, 4, 5, 6]
    assert lines == [lines[0]] * 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(GOOD.encode("utf-16"), "UTF-16", id="UTF-16"),
        pytest.param(GOOD.encode("utf-16-be"), "UTF-16", id="UTF-16 without a mark"),
        pytest.param(f"[{GOOD}]".encode(), "JSON array", id="array"),
        pytest.param(b'{\n  "prompt": "a"\n}', "indented", id="indented"),
        pytest.param(b"\x1f\x8b\x08", "compressed", id="gzip"),
    ],
)
def test_a_file_of_another_kind_is_refused_by_name(lockstep, model, tmp_path, content, cause):
    batch = tmp_path / "in.jsonl"
    batch.write_bytes(content)
    done = lockstep.run("generate", model, "--input", batch, status=1)
    assert cause in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--top-p", 2], "top_p must be"),
        (["--temperature", "warm"], "temperature must be a number"),
        (["--min-tokens", 3, "--max-tokens", 2], "must not exceed"),
        (["--logprobs", 2], "--output -"),
        (["--block-size", 24], "power of two"),
        (["--threads", 5000], "--threads: '5000' is not a whole number from 1 to 1024"),
        (["--chat-template-date", "2025-06-31"], "must be a date"),
        (["--skip-tokenizer-init"], "needs the tokenizer"),
    ],
    ids=str,
)
def test_a_bad_value_is_a_mistake_that_needs_no_model(lockstep, tmp_path, flags, cause):
    assert cause in lockstep.run("generate", tmp_path, "Hi", *flags, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stop-token-ids", VOCAB], f"from 0 to {VOCAB - 1}"),
        (["--max-model-len", 4096], "at most 2048"),
        (["--max-model-len", 100, "--num-gpu-blocks-override", 4], "holds only 64 tokens"),
    ],
    ids=str,
)
def test_what_this_model_cannot_do_is_refused(lockstep, model, flags, cause):
    assert cause in lockstep.run("generate", model, "Hi", *flags, status=1).stderr


def test_a_small_cache_lowers_the_context(lockstep, model):
    flags = ["--num-gpu-blocks-override", 2, "--ignore-eos", "--output", "-"]
    done = lockstep.run("generate", model, "Hi", *flags)
    (result,) = parse(done.stdout)
    assert "lowered from 2048 to 32" in done.stderr
    assert len(result["prompt_token_ids"] + result["token_ids"]) == 32


def test_output_destroys_nothing_unasked(lockstep, model, tmp_path):
    batch, link, out = tmp_path / "in.jsonl", tmp_path / "link", tmp_path / "out.jsonl"
    batch.write_text(GOOD)
    link.symlink_to(batch)
    out.write_text("earlier\n" * 1000)

    def run(model, *flags, status=1):
        return lockstep.run("generate", model, "--input", batch, "--output", *flags, status=status)

    assert "also the input" in run(model, link, "--overwrite").stderr
    assert "--overwrite" in run(model, out).stderr
    run(tmp_path, out, "--overwrite")  # not a model
    assert (batch.read_text(), out.read_text()) == (GOOD, "earlier\n" * 1000)
    run(model, out, "--overwrite", status=0)
    assert [line["id"] for line in parse(out.read_text())] == ["good"]


def test_a_full_disk_leaves_whole_results(lockstep, model, tmp_path):
    out = tmp_path / "out.jsonl"
    with lockstep.start("generate", model, "--input", "-", "--output", out) as process:
        process.stdin.write(GOOD + "\n")
        process.stdin.flush()
        while "context" not in process.stderr.readline():
            assert process.poll() is None
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        _, stderr = process.communicate(f"{GOOD}\n" * 20, 120)
    assert process.returncode == 1
    assert f"cannot write {out}" in stderr
    assert f"the first {len(parse(out.read_text()))} requests" in stderr


@pytest.mark.parametrize("ending", ["Ctrl-C", "closed pipe"])
def test_results_come_before_the_input_ends(lockstep, model, ending):
    with lockstep.start("generate", model, "--input", "-") as process:
        try:
            print(GOOD, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == "good"
            if ending == "Ctrl-C":
                process.send_signal(signal.SIGINT)
            else:
                process.stdout.close()
                print(GOOD, file=process.stdin, flush=True)
            assert process.wait(60) == (-signal.SIGINT if ending == "Ctrl-C" else 1)
        finally:
            process.kill()
        assert "the first 1 requests" in process.stderr.read()


def test_a_long_file_is_read_as_it_runs(lockstep, model, tmp_path):
    batch = tmp_path / "in.jsonl"
    batch.write_text((json.dumps({"prompt": [7] * 17, "max_tokens": 1}) + "\n") * 1500)
    done = lockstep.run("generate", model, "--input", batch, stdin=subprocess.DEVNULL)
    assert [line["id"] for line in parse(done.stdout)] == list(range(1, 1501))
    assert f"{1499 * 16} cache hits" in done.stderr


def test_the_model_folder_sets_defaults_eos_and_padding(lockstep, tmp_path):
    """The tokenizer ends at 400, before the model does. Each of three files names an EOS."""
    model = checkpoints.write("llama", tmp_path / "model")
    checkpoints.write_tokenizer(model, 400)
    config = json.loads((model / "config.json").read_text())
    checkpoints.write_json(model / "config.json", config | {"eos_token_id": 65})
    checkpoints.write_json(
        model / "generation_config.json", {"eos_token_id": [66], "do_sample": True, "top_k": 1}
    )
    requests = [{"logit_bias": {eos: 100}} for eos in (65, 66, 399)]
    requests += [{"top_k": 0, "temperature": 5, "max_tokens": 100, "ignore_eos": True}]
    requests += [{"ignore_eos": True}, {"ignore_eos": True, "temperature": 0}]
    *stopped, hot, default, greedy = lockstep.generate(
        model, [{"prompt": "Hi", "max_tokens": 8} | request for request in requests]
    )
    assert [(r["token_ids"], r["text"], r["finish_reason"]) for r in stopped] == [
        ([eos], "", "stop") for eos in (65, 66, 399)
    ]
    assert max(hot["token_ids"]) < 400
    assert default["token_ids"] == greedy["token_ids"]


def test_constraints_work_as_flags_and_a_line_overrides_them(lockstep, model):
    flags = ["--structured-outputs", '{"choice": ["Y", "N"]}', "--bad-words", "N"]
    requests = [{"prompt": "a"}, {"prompt": "a", "structured_outputs": {"regex": "[NQ]{3}"}}]
    assert [result["text"] for result in lockstep.generate(model, requests, *flags)] == ["Y", "QQQ"]
    broken = ["--structured-outputs", '{"regex": "(a"}']
    assert "unclosed group" in lockstep.run("generate", model, "a", *broken, status=1).stderr
