"""The command line: help, version, spellings, and mistakes."""

import json
import re
from pathlib import Path

import pytest

COMMANDS = ["generate", "chat", "serve", "verify", "bench", "doctor", "keygen", "worker"]
DOCS = Path(__file__).resolve().parents[2] / "docs"
MANUAL = (DOCS / "cli.md").read_text() + (DOCS / "serving.md").read_text()


@pytest.mark.parametrize("args", [["--help"], ["-h"], ["help"]], ids=" ".join)
def test_help_lists_the_commands(lockstep, args):
    done = lockstep.run(*args)
    assert re.findall(r"^  ([a-z]+) ", done.stdout, re.MULTILINE) == COMMANDS
    assert done.stderr == ""


def test_no_arguments_is_a_mistake_that_gets_the_help(lockstep):
    done = lockstep.run(status=2)
    assert (done.stdout, done.stderr) == ("", lockstep.run("--help").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_that_the_manual_covers(lockstep, command):
    text = lockstep.run(command, "--help").stdout
    assert text.startswith(f"Usage: lockstep {command} ")
    assert max(map(len, text.splitlines())) <= 80
    assert lockstep.run("help", command).stdout == text
    assert lockstep.run(command, "--nonsense", "-h").stdout == text

    # The request's fields have a page of their own.
    own_flags = re.sub(r"\nRequest .*?\n\n", "\n", text, flags=re.DOTALL)
    flags = re.findall(r"^  (--[a-z-]+)", own_flags, re.MULTILINE)
    assert len(flags) == len(set(flags)) >= 2
    assert [flag for flag in flags if f"`{flag}" not in MANUAL] == []


def plain(text):
    return re.sub(r"`|(?<=\d),(?=\d{3})", "", text.strip())


def defaults_in_help(lockstep, command):
    text = lockstep.run(command, "--help").stdout
    entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=  --)", text)[1:])
    found = (re.match(r"(--[a-z-]+).*\(default: (.*?)[;)]", entry) for entry in entries)
    return {match[1]: plain(match[2]) for match in found if match}


def defaults_in_page(page, heading):
    """From the tables with this first heading. A row's default is that of its first flag."""
    pattern = rf"^\| {heading} \| Default \|.*\n.*\n((?:\|.*\n)+)"
    tables = re.findall(pattern, (DOCS / page).read_text(), re.MULTILINE)
    rows = (re.split(r"(?<!\\)\|", row)[1:3] for row in "".join(tables).splitlines())
    return [(re.findall(r"`(--[a-z-]+)", flags), plain(default)) for flags, default in rows]


@pytest.mark.parametrize(
    ("page", "heading", "command"),
    [
        ("cli.md", "Option", "generate"),
        ("serving.md", "Option", "serve"),
        ("operations.md", "Option", "serve"),
        ("speculation.md", "Option", "serve"),
        ("benchmarking.md", "Option", "bench"),
        ("hosts.md", "Option of `worker`", "worker"),
    ],
)
def test_the_manual_states_the_tables_defaults(lockstep, page, heading, command):
    actual = defaults_in_help(lockstep, command)
    # A row that only lists several flags leaves their defaults to another page.
    stated = {row[0]: text for row, text in defaults_in_page(page, heading) if text or not row[1:]}
    assert stated and stated == {flag: actual.get(flag, "") for flag in stated}


@pytest.mark.parametrize("args", [["--version"], ["-V"], ["bench", "--version"]], ids=" ".join)
def test_version(lockstep, args):
    cuda = "with" if (lockstep.build / "lib" / "liblockstep_cuda.so").exists() else "without"
    pattern = rf"lockstep (\d+\.\d+\.\d+) \(build \1\+[0-9a-f]{{12}}, {cuda} CUDA\)\n"
    assert re.fullmatch(pattern, lockstep.run(*args).stdout)


def test_help_that_cannot_be_written_is_an_error(lockstep):
    with open("/dev/full", "w") as full:
        assert "No space left" in lockstep.run("--help", stdout=full, status=1).stderr


MISTAKES = {
    "misspelt command": ("genrate m a", "unknown command 'genrate'; did you mean generate?"),
    "unknown command": ("train", "unknown command 'train'\n"),
    "flag before the command": ("--tp 2 generate m a", "the first argument must be a command"),
    "misspelt flag": ("generate m a --temprature 0", "did you mean --temperature?"),
    "abbreviated flag": ("generate m a --tensor-parallel 2", "mean --tensor-parallel-size?"),
    "word left out": ("generate m a --no-prefix-caching", "mean --no-enable-prefix-caching?"),
    "one dash": ("generate m a -threads 2", "did you mean --threads?"),
    "nothing like it": ("generate m a --zzzzzz=1", "unknown option --zzzzzz\n"),
    "another command's flag": ("verify m --input f", "unknown option --input"),
    "prompt with a dash": ("generate m -xyzzy", "put -- before a text that starts with a dash"),
    "no model": ("bench", "MODEL is missing"),
    "system prompt alone": ("generate m a --system-prompt s", "--system-prompt needs --chat"),
    "several answers in a chat": ("chat m --n 2", "unknown option --n"),
    "rate without a server": ("bench m --request-rate 2", "need --url"),
    "no rate": ("bench m --request-rate 0", "'0' is not a number above 0"),
    "nothing to send": ("bench m --url http://x", "either --workload or --dataset-path"),
    "rows of a server": ("bench m --url http://x --rows decode", "do not go with --url"),
    "no prompt": ("generate m", "give either a PROMPT or --input FILE\n"),
    "prompt and batch": ("generate m a --input f", "not both"),
    "prompt without quotes": ("generate m two words", "unexpected argument 'words'; put a prompt"),
    "value missing at the end": ("generate m a --tp", "--tp needs a value"),
    "value missing before a flag": ("generate m a --stop --seed 1", "--stop needs a value"),
    "empty value": ("generate m a --output=", "--output: the value is empty"),
    "value for a switch": ("generate m a --enforce-eager=1", "--enforce-eager takes no value"),
    "zero": ("generate m a --tp 0", "--tp: '0' is not a whole number from 1 to 8"),
    "too many ranks": ("generate m a --tp=9", "--tp: '9' is not a whole number from 1 to 8"),
    "negative": ("generate m a --threads -1", "'-1' is not a whole number"),
    "trailing text": ("generate m a --max-num-seqs 4x", "'4x' is not a whole number"),
    "overflow": ("generate m a --max-model-len 4294967297", "is not a whole number"),
    "overflow by suffix": ("generate m a --max-model-len 4194305K", "is not a whole number"),
    "percentage": ("generate m a --gpu-memory-utilization 90", "above 0 and at most 1"),
    "not a number": ("generate m a --gpu-memory-utilization nan", "above 0 and at most 1"),
    "unknown choice": ("generate m a --device gpu", "'gpu' is not one of auto|cpu|cuda"),
    "two choices": ("generate m a --device cpu|cuda", "is not one of"),
    "size twice": ("verify m --tp 1,2,1", "1 is listed twice"),
    "gap in a list": ("verify m --tp 1,,2", "'' is not a whole number"),
    "control characters": ("generate m a --x\x1b[2J\ny", r"--x\x1b[2J\x0ay"),
    "worker without an address": ("worker", "--coordinator is missing"),
    "worker without mpirun": ("worker --coordinator ipc://x", "must be started by Open MPI"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_is_named_and_exits_2(lockstep, case):
    line, message = MISTAKES[case]
    done = lockstep.run(*line.split(" "), status=2)
    assert message in done.stderr and done.stdout == ""
    assert re.fullmatch(r"lockstep: error: .*\nTry 'lockstep (\w+ )?--help'\.\n", done.stderr)


SPELLINGS = {
    "plain": "MODEL --max-tokens 3 --seed 5 --ignore-eos --output - -- -x",
    "equals and underscores": "MODEL --max_tokens=3 --seed=5 --ignore_eos --output=- -- -x",
    "flags first": "--max-tokens 3 --seed 5 -tp 1 --max-model-len 1K --output - -- MODEL -x",
    "the last one counts": "MODEL --max-tokens 9 --max-tokens 3 --seed 5 --output - "
    "--no-enable-prefix-caching --enable-prefix-caching --frequency-penalty -0.0 -- -x",
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_spellings(lockstep, checkpoint, case):
    args = [checkpoint("llama") if arg == "MODEL" else arg for arg in SPELLINGS[case].split()]
    result = json.loads(lockstep.run("generate", *args).stdout)
    assert result["prompt_token_ids"][-2:] == [ord("-"), ord("x")]
    assert (len(result["token_ids"]), result["seed"]) == (3, 5)


def test_auto_with_the_gpus_hidden_runs_on_the_cpu_and_can_be_quiet(lockstep, checkpoint):
    args = ["a", "--max-tokens", 2, "--device", "auto", "--log-level", "error"]
    done = lockstep.run("generate", checkpoint("llama"), *args, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.stdout and done.stderr == ""


def test_cuda_without_a_gpu_gets_the_remedy(lockstep, checkpoint):
    args = ["generate", checkpoint("llama"), "a", "--device", "cuda"]
    done = lockstep.run(*args, env={"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert "--device cpu" in done.stderr and done.stdout == ""
