"""`generate --resume`, and the signals that interrupt a batch."""

import contextlib
import json
import re
import resource
import shutil
import signal
import time

import agent_model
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
def test_no_result_is_computed_again(batch):
    requests = [{"prompt": [i], "seed": i} for i in range(30)]
    batch.run("--resume", requests=requests[:20], status=0)
    stderr = batch.run("--resume", "--tp", 2, requests=requests, status=0)
    assert "had the results of 20 of the 30 requests" in stderr
    assert f": {10 * 4} tokens generated" in stderr


@pytest.mark.slow
def test_choices_go_on_from_the_seed_that_was_drawn(batch):
    requests = [{"prompt": "a"}, {"prompt": "b", "n": 4, "seed": -1}]
    batch.run(requests=requests, status=0)
    before = batch.output.read_bytes()
    batch.output.write_bytes(b"".join(before.splitlines(keepends=True)[:3]))
    batch.run("--resume", requests=requests, status=0)
    assert batch.output.read_bytes() == before


GIVEN_UP = "the workers failed each time that they ran this request, so it was given up"


@pytest.mark.parametrize("kept", [23, 12], ids=["complete", "unfinished"])
def test_a_request_that_was_given_up_runs_again(batch, whole, tmp_path, kept):
    first, choices = (
        as_lines([{"id": name, "error": f"line {line}: {GIVEN_UP}"}]).encode()
        for name, line in (("twice", 1), ("choices", 7))
    )
    target = tmp_path / "target"
    target.write_bytes(b"".join([first, *whole[1:6], choices, *whole[9:kept]]))
    target.chmod(0o640)
    batch.output.symlink_to(target)
    assert "3 of 19 requests failed" in batch.run("--resume")
    assert target.read_bytes() == b"".join(whole) and target.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "target"}


def test_a_line_that_has_been_corrected_gets_its_result(batch, whole):
    batch.output.write_bytes(b"".join(whole))
    requests = [*REQUESTS[:3], {"id": "refused", "prompt": "a"}, {"prompt": "b"}, *REQUESTS[5:]]
    assert "1 of 19 requests failed" in batch.run("--resume", requests=requests)
    lines = batch.output.read_bytes().splitlines(keepends=True)
    assert [len(json.loads(line)["token_ids"]) for line in lines[3:5]] == [4, 4]
    assert lines[:3] + lines[5:] == whole[:3] + whole[5:]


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
    "response_format": {"type": "json_object"},
    "structured_outputs": {"regex": "a+"},
    "allowed_token_ids": [1, 2],
    "bad_words": ["ab"],
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "echo": True,
    "logprobs": 1,
    "prompt_logprobs": 0,
    "choice_index": 1,
    "output_prefix": [1],
    "logprob_token_ids": [1],
}
SHOWN = {"max_tokens", "seed", "n", "add_special_tokens", "chat_template_kwargs"}
SHOWN |= {"add_generation_prompt", "continue_final_message"}
SHOWN |= {"truncate_prompt_tokens", "truncation_side"}
SHOWN |= {"return_routed_experts", "routed_experts_prompt_start"}  # see test_api_training.py
TOOL = {"type": "function", "function": {"name": "get_time"}}
FORCED = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
# For each field of a chat's: the request before, and the value after.
CHAT_EDITS = [
    ("tools", {"tools": [TOOL]}, [{"function": {"name": "get_time", "strict": True}}]),
    ("tool_choice", {"tools": [TOOL]}, "none"),
    ("tool_choice", FORCED, TOOL),
    ("parallel_tool_calls", {"tools": [TOOL]}, False),
    ("reasoning_effort", {}, "none"),
    ("include_reasoning", {}, False),
    ("thinking_token_budget", {"thinking_token_budget": 1}, 2),
]
NO_EFFECT = {"priority": 3, "cache_salt": "a"}


def test_the_hash_tells_apart_every_field_that_a_result_does_not_show(lockstep, model):
    section = lockstep.run("generate", "--help").stdout.split("\nRequest")[1].split("\n\n")[0]
    flags = re.findall(r"^  --(?:no-)?([\w-]+)", section, re.MULTILINE)
    known = {*HASHED, *SHOWN, *NO_EFFECT, *(field for field, _, _ in CHAT_EDITS)}
    assert {flag.replace("-", "_") for flag in flags} == known

    edits = [{}, *({name: value} for name, value in HASHED.items())]
    edits += [{"logit_bias": {"1": 1, "2": 0.5}}, {"stop": ["a", "bc"]}, {"stop_token_ids": [3]}]
    edits += [{"choice_index": 2}, {"output_prefix": [2]}, {"logprob_token_ids": [2]}]
    results = lockstep.generate(model, [{"prompt": "a"} | edit for edit in edits], *FLAGS)
    assert len({result["settings_hash"] for result in results}) == len(edits)


def test_a_change_in_a_chats_tools_or_reasoning_is_noticed(lockstep, tmp_path):
    batch = Batch(lockstep, agent_model.write(tmp_path / "agent"), tmp_path)
    chat = {"id": 0, "messages": [{"role": "user", "content": "Hi"}], "seed": 1}
    batch.run(requests=[chat | before for _, before, _ in CHAT_EDITS], status=0)
    results = batch.output.read_bytes().splitlines(keepends=True)
    for (field, before, value), result in zip(CHAT_EDITS, results, strict=True):
        stderr = batch.refusal(result, requests=[chat | before | {field: value}])
        assert re.search("tokens differ|another such field differs", stderr), field


def test_the_same_settings_may_be_spelt_another_way(batch):
    first = {"prompt": "a", "logit_bias": {"1": 1, "2": 2}, "top_k": 0, "temperature": 0.5}
    batch.run(requests=[first], status=0)
    before = batch.output.read_bytes()
    again = {"logit_bias": {"2": 2.0, "1": 1}, "top_k": -1, "prompt": "a"} | NO_EFFECT
    batch.run("--resume", "--temperature", 0.5, requests=[again], status=0)
    assert batch.output.read_bytes() == before


def test_a_batch_records_its_date_and_goes_on_with_it(batch):
    """The time of day would show a second reading of the clock."""
    template = "{{ strftime_now('%Y-%m-%d %a %H:%M:%S') }} {{ messages[0].content }}"
    flags, requests = ["--chat", "--echo", "--chat-template", template], REQUESTS[2::-1]
    batch.run(*flags, "--chat-template-date", "2024-02-29", requests=requests, status=0)
    before = batch.output.read_bytes()
    dates = [json.loads(line).get("chat_template_date") for line in before.splitlines()]
    assert dates == [None, "2024-02-29", "2024-02-29"]
    kept = b"".join(before.splitlines(keepends=True)[:2])
    stderr = batch.refusal(kept, *flags, "--chat-template-date", "2024-03-01", requests=requests)
    assert "line 2 has the fingerprint" in stderr
    batch.run("--resume", *flags, requests=requests, status=0)
    assert batch.output.read_bytes() == before

    batch.run("--overwrite", *flags, requests=requests, status=0)
    today = json.loads(batch.output.read_bytes().splitlines()[1])
    assert re.match(rf"{today['chat_template_date']} \w+ 00:00:00", today["text"])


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


def test_another_fingerprint_is_refused_though_every_result_agrees(batch, whole, tmp_path):
    batch.model = shutil.copytree(batch.model, tmp_path / "other")
    checkpoints.write_json(batch.model / "generation_config.json", {"eos_token_id": [2099, 77]})
    assert "line 1 has the fingerprint fp_" in batch.refusal(b"".join(whole[:20]))


def test_a_flag_keeps_the_results_of_another_fingerprint(batch, whole, tmp_path):
    """As after an upgrade: a default has moved, and a request that ran is now refused."""
    batch.model = shutil.copytree(batch.model, tmp_path / "other")
    checkpoints.write_json(batch.model / "generation_config.json", {"temperature": 0.5})
    flag, kept = "--allow-mixed-fingerprints", b"".join(whole[:21])
    assert "the id differs" in batch.refusal(kept, flag, requests=REQUESTS[2:])
    requests = [*REQUESTS[:6], REQUESTS[6] | {"top_p": 7}, *REQUESTS[7:]]
    stderr = batch.run("--resume", flag, requests=requests)
    assert "keeps 18 results" in stderr and "3 of 19 requests failed" in stderr
    assert "line 1 of" in stderr and "temperature, stop or another" in stderr
    assert batch.output.read_bytes().startswith(kept)
    old, *new = (json.loads(line) for line in batch.output.read_bytes().splitlines()[20:])
    assert [line["index"] for line in new] == [1, 2]
    assert f"fingerprint {new[0]['fingerprint']}" in stderr
    assert old["fingerprint"] != new[0]["fingerprint"]


@pytest.mark.parametrize(
    ("flags", "cause", "status"),
    [
        (["--allow-mixed-fingerprints"], "needs --resume", 2),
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
            time.sleep(1)  # Any sooner, it would count as the same signal.
            process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert batch.output.read_bytes() == whole[0]
