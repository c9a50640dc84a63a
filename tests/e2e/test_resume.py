"""`generate --resume`, and the signals that interrupt a batch."""

import contextlib
import json
import re
import resource
import shutil
import signal
import time

import checkpoints
import pytest

TINY = checkpoints.Variant(hidden=64, heads=2, ffn=128, vocab=2100, positions=65536)
FLAGS = ["--threads", 1, "--max-tokens", 4, "--ignore-eos", "--enforce-eager"]
# Line numbers stand in for missing ids, and others repeat. Results 7 to 9 are one request's, and
# so are 21 to 23, the last.
REQUESTS = [
    {"id": "twice", "prompt": "one", "seed": 1},
    {"id": "twice", "prompt": "two", "seed": -2, "logprobs": 2},
    {"prompt": [5, 6, 7], "seed": 3, "max_tokens": 0},
    {"id": "refused", "prompt": ""},
    "not an object",
    {"id": {"b": 0.1, "a": [None]}, "messages": [{"role": "user", "content": "é\0"}], "seed": 4},
    {"id": "choices", "prompt": "three", "seed": 5, "n": 3},
    *({"prompt": f"filler {i}", "seed": i} for i in range(10)),
    {"id": "refused late", "prompt": [-1]},
    {"id": "last", "prompt": "four", "seed": 6, "n": 3},
]
ENDLESS = {"prompt": "a", "seed": 1, "max_tokens": 65000}


def as_lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


class Batch:
    def __init__(self, lockstep, model, folder):
        self.lockstep, self.model, self.output = lockstep, model, folder / "out.jsonl"
        self.input = folder / "in.jsonl"

    def run(self, *flags, requests=REQUESTS, status=1):
        self.input.write_text(as_lines(requests))
        files = ["--input", self.input, "--output", self.output]
        return self.lockstep.run(
            "generate", self.model, *files, *FLAGS, *flags, status=status
        ).stderr

    def refusal(self, content, *flags, **options):
        self.output.write_bytes(content)
        stderr = self.run("--resume", *flags, **options)
        assert self.output.read_bytes() == content
        return stderr

    @contextlib.contextmanager
    def running(self, requests, *flags):
        """A run whose first result is written, and whose input stays open."""
        files = ["--input", "-", "--output", self.output]
        with self.lockstep.start("generate", self.model, *files, *FLAGS, *flags) as process:
            try:
                print(as_lines(requests), end="", file=process.stdin, flush=True)
                while not (self.output.exists() and self.output.stat().st_size):
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.005)
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(TINY, tmp_path_factory.mktemp("model"))


@pytest.fixture
def batch(lockstep, model, tmp_path):
    return Batch(lockstep, model, tmp_path)


@pytest.fixture(scope="module")
def whole(lockstep, model, tmp_path_factory):
    """The lines of an uninterrupted run."""
    batch = Batch(lockstep, model, tmp_path_factory.mktemp("whole"))
    assert "3 of 19 requests failed" in batch.run()
    lines = batch.output.read_bytes().splitlines(keepends=True)
    assert len(lines) == 23
    return lines


# name: the whole lines, the bytes of the next one, and what follows them
CUTS = {
    "in the first line's opening": (0, 3, b""),
    "after errors": (5, 0, b""),
    "in a choice": (8, 40, b""),
    "zeros after a power cut": (18, 20, bytes(4096)),
    "before the last newline": (22, -1, b""),
    "complete": (23, 0, b""),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_file_is_completed_to_the_same_bytes(batch, whole, cut):
    lines, size, tail = CUTS[cut]
    batch.output.write_bytes(
        b"".join(whole[:lines]) + b"".join(whole[lines : lines + 1])[:size] + tail
    )
    assert "3 of 19 requests failed" in batch.run("--resume")
    assert batch.output.read_bytes() == b"".join(whole)


@pytest.mark.slow
def test_only_the_last_results_are_computed_again(batch):
    requests = [{"prompt": [i], "seed": i} for i in range(30)]
    batch.run("--resume", requests=requests[:20], status=0)
    stderr = batch.run("--resume", "--tp", 2, requests=requests, status=0)
    assert "had the results of 20 of the 30 requests" in stderr
    assert f": {(8 + 10) * 4} tokens generated" in stderr


@pytest.mark.slow
def test_choices_go_on_from_the_seed_that_was_drawn(batch):
    requests = [{"prompt": "a"}, {"prompt": "b", "n": 4, "seed": -1}]
    batch.run(requests=requests, status=0)
    before = batch.output.read_bytes()
    batch.output.write_bytes(b"".join(before.splitlines(keepends=True)[:3]))
    batch.run("--resume", requests=requests, status=0)
    assert batch.output.read_bytes() == before


@pytest.mark.slow
def test_an_error_of_the_model_stays_and_counts(batch, whole):
    """Whether a drawn seed would meet it again, nobody knows."""
    cause = "no token could be sampled: the logits held a NaN or an infinity"
    cause += " (with float16, try --dtype bfloat16)"
    first = as_lines([{"id": "twice", "error": f"line 1: {cause}"}]).encode()
    batch.output.write_bytes(first)
    assert "4 of 19 requests failed" in batch.run("--resume")
    assert batch.output.read_bytes() == b"".join([first, *whole[1:]])


# name: the request, its new fields, the line that is refused, and why
EDITS = {
    "id": (1, {"id": "other"}, 2, "the id differs"),
    "prompt": (0, {"prompt": "uno"}, 1, "the prompt's tokens differ"),
    "seed": (1, {"seed": 2}, 2, "the seed differs"),
    "more tokens": (0, {"max_tokens": 5}, 1, "max_tokens differs"),
    "fewer tokens": (0, {"max_tokens": 3}, 1, "max_tokens differs"),
    "more choices": (0, {"n": 2}, 1, "n differs"),
    "one choice": (6, {"n": 1}, 7, "n differs"),
    "now bad": (0, {"top_p": 7}, 1, "now refused; line 1: top_p"),
    "now good": (3, {"prompt": "a"}, 4, "now accepted"),
    "temperature": (1, {"temperature": 0.5}, 2, "temperature, stop or another such field"),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_the_results_of_another_input_are_refused(batch, whole, edit):
    index, fields, line, cause = EDITS[edit]
    requests = [request | fields if i == index else request for i, request in enumerate(REQUESTS)]
    stderr = batch.refusal(b"".join(whole[:21]) + whole[21][:30], requests=requests)
    assert f"left as it was: line {line} " in stderr and cause in stderr


# A value for each field that differs from its default and from FLAGS.
HASHED = {
    "min_tokens": 1,
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 1,
    "min_p": 0.5,
    "repetition_penalty": 0.5,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "logit_bias": {"1": 0.5, "2": 1},
    "stop": ["ab", "c"],
    "stop_token_ids": [1, 2],
    "ignore_eos": False,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "echo": True,
    "logprobs": 1,
    "prompt_logprobs": 0,
}
SHOWN = {"max_tokens", "seed", "n", "add_special_tokens", "chat_template_kwargs"}
SHOWN |= {"add_generation_prompt", "continue_final_message"}
NO_EFFECT = {"priority": 3, "cache_salt": "a"}


def test_the_hash_tells_apart_every_field_that_a_result_does_not_show(lockstep, model):
    section = lockstep.run("generate", "--help").stdout.split("\nRequest")[1].split("\n\n")[0]
    flags = re.findall(r"^  --(?:no-)?([\w-]+)", section, re.MULTILINE)
    assert {flag.replace("-", "_") for flag in flags} == {*HASHED, *SHOWN, *NO_EFFECT}

    edits = [{}, *({name: value} for name, value in HASHED.items())]
    edits += [{"logit_bias": {"1": 1, "2": 0.5}}, {"stop": ["a", "bc"]}, {"stop_token_ids": [3]}]
    results = lockstep.generate(model, [{"prompt": "a"} | edit for edit in edits], *FLAGS)
    assert len({result["settings_hash"] for result in results}) == len(edits)


def test_the_same_settings_may_be_spelt_another_way(batch):
    first = {"prompt": "a", "logit_bias": {"1": 1, "2": 2}, "top_k": 0, "temperature": 0.5}
    batch.run(requests=[first], status=0)
    before = batch.output.read_bytes()
    again = {"logit_bias": {"2": 2.0, "1": 1}, "top_k": -1, "prompt": "a"} | NO_EFFECT
    batch.run("--resume", "--temperature", 0.5, requests=[again], status=0)
    assert batch.output.read_bytes() == before


def test_a_batch_keeps_one_date_with_which_it_can_be_resumed(batch):
    """The time of day stands in for a midnight that passes."""
    flags = ["--chat", "--echo", "--chat-template", "{{ strftime_now('%Y-%m-%d %a %H:%M:%S') }}"]
    batch.run(*flags, requests=REQUESTS[:2], status=0)
    before = batch.output.read_bytes()
    first, _ = before.splitlines(keepends=True)
    flags += ["--chat-template-date"]
    stderr = batch.refusal(first, *flags, "2024-02-29", requests=REQUESTS[:2])
    assert "--chat-template-date" in stderr
    batch.run("--resume", *flags, json.loads(first)["text"][:10], requests=REQUESTS[:2], status=0)
    assert batch.output.read_bytes() == before


@pytest.mark.slow
def test_results_past_the_input_are_refused(batch, whole):
    assert "line 7 lies past the input's end" in batch.refusal(
        b"".join(whole), requests=REQUESTS[:6]
    )


@pytest.mark.parametrize(
    "content", [b"notes", b"notes\n", b'{"id": 1, "prompt": "a"}', b'{"id": 1}, {"id"'], ids=repr
)
def test_a_file_of_another_kind_is_refused_before_the_model_loads(batch, tmp_path, content):
    batch.model = tmp_path
    assert "line 1 is not a result" in batch.refusal(content)


def test_an_input_line_that_is_no_longer_json_is_given_as_the_cause(batch, whole):
    stderr = batch.refusal(whole[0], requests=[REQUESTS[0] | {"temperature": float("nan")}])
    assert "now refused; line 1: invalid JSON" in stderr and "near 'NaN'" in stderr


def test_a_damaged_line_in_the_middle_is_refused(batch, whole):
    content = b"".join([*whole[:2], b"\r\n", whole[2][:30], *whole[3:]])
    assert "line 4 is not a result" in batch.refusal(content)


@pytest.mark.slow
def test_another_checkpoint_is_refused(batch, whole, tmp_path):
    batch.model = shutil.copytree(batch.model, tmp_path / "other")
    checkpoints.write_weights(batch.model, checkpoints.make_tensors(TINY, seed=1))
    assert "fingerprint" in batch.refusal(b"".join(whole[:20]))


@pytest.mark.parametrize(
    ("flags", "cause", "status"),
    [
        (["--resume", "--overwrite"], "not both", 2),
        (["--resume", "--output", "-"], "a file as --output", 2),
        (["--resume", "--output", "/dev/null"], "not a regular file", 1),
        ([], "pass --resume", 1),
    ],
    ids=str,
)
def test_flags_that_do_not_fit(batch, whole, flags, cause, status):
    batch.output.write_bytes(whole[0])
    assert cause in batch.run(*flags, status=status)
    assert batch.output.read_bytes() == whole[0]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL", "full disk"])
def test_an_interrupted_run_goes_on(batch, whole, ending):
    with batch.running(REQUESTS[:2]) as process:
        for flag in ("--resume", "--overwrite"):
            assert "another run is writing" in batch.run(flag)
        if ending == "full disk":
            room = len(b"".join(whole[:8])) + 10
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
            process.stdin.write(as_lines(REQUESTS[2:]))
        else:
            process.send_signal(signal.Signals[ending])
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == (1 if ending == "full disk" else -signal.Signals[ending])
    assert ("again with --resume" in stderr) == (ending != "SIGKILL")
    assert batch.output.read_bytes().count(b"\n") <= 8
    batch.run("--resume")
    assert batch.output.read_bytes() == b"".join(whole)


def await_drain(process):
    process.terminate()
    while "--resume" not in (line := process.stderr.readline()):
        assert line, "it ended without saying how to go on"
    assert "SIGTERM" in line


@pytest.mark.slow
@pytest.mark.cpu
def test_sigterm_finishes_the_open_requests_and_takes_no_more(batch):
    requests = [REQUESTS[0], ENDLESS | {"max_tokens": 1000}]
    with batch.running(requests, "--shutdown-timeout", 600) as process:
        await_drain(process)
        stderr = process.communicate(as_lines(requests), 600)[1]
    assert process.returncode == -signal.SIGTERM and "the first 2 requests" in stderr
    results = map(json.loads, batch.output.read_text().splitlines())
    assert [len(result["token_ids"]) for result in results] == [4, 1000]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["time-out", "second signal"])
def test_a_drain_is_bounded(batch, whole, ending):
    seconds = 1 if ending == "time-out" else 600
    with batch.running([REQUESTS[0], ENDLESS], "--shutdown-timeout", seconds) as process:
        await_drain(process)
        if ending == "second signal":
            process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert batch.output.read_bytes() == whole[0]
