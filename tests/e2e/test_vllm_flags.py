"""Command lines, config files and variables that were written for `vllm serve`."""

import json
import re
import shlex

import pytest
from openai_api.api_server import COMPLETIONS, serve

# Parsing ends here, with status 1, once every option has been accepted.
NO_MODEL = "/no/such/model"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")


def parse(lockstep, line, status, **options):
    args = [NO_MODEL if word == "M" else word for word in shlex.split(line)]
    return lockstep.run("serve", *args, "--port", 0, status=status, timeout=60, **options).stderr


ACCEPTED = {
    "what Lockstep does anyway": "M --trust-remote-code --enable-chunked-prefill "
    "--enable-prompt-tokens-details --disable-log-stats",
    "by value": "M --kv-cache-dtype auto --max-logprobs 5 --tokenizer-mode=auto --runner generate "
    "--distributed-executor-backend mp --quantization None --cpu-offload-gb 0",
    "short forms": "M -tp 1 -pp 1 -dp=1 -O3 -O 2 -O=1 -ep -asc 2",
    "opposites": "M --no-enable-lora --disable-lora --disable-log-requests "
    "--disable-prefix-caching --enable-log-stats --no-async-scheduling",
    "underscores": "M --trust_remote_code --max_num_seqs 8 --pipeline_parallel_size 1",
    "dotted keys": "M -cc.mode=3 --compilation-config.cudagraph_mode FULL "
    "--limit-mm-per-prompt.image 0 -cc.custom_ops+ a,b",
    "lists": "--model M --served-model-name a b --cudagraph-capture-sizes 1 2 4",
    "sizes": "M --max-num-batched-tokens 25.6k --max-total-body-bytes 1G",
    "other names": "M --device-memory-utilization 0.8 --load-format hf --log-level INFO --hf-token",
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(lockstep, case):
    assert re.search(f"error: .*{NO_MODEL}", parse(lockstep, ACCEPTED[case], 1))


def test_flags_that_change_nothing_are_logged(lockstep):
    log = parse(lockstep, "M --trust-remote-code -O3 --max-num-seqs 4", 1)
    assert "change nothing here: --trust-remote-code --optimization-level\n" in log


def test_every_flag_that_cannot_be_honoured_is_in_one_message(lockstep):
    line = """M -q gguf --trust-remote-code -pp 2 --enable-lora --lora-modules a=b c=d --max-loras 2
        --no-enable-chunked-prefill --ssl-certfile c --kv-transfer-config.kv_role kv_both -tp 16
        -sc '{"method": "eagle3", "parallel_drafting": true}' --frobnicate 3"""
    head, *items, _ = parse(lockstep, line, 2).splitlines()
    assert head == "lockstep: error: 10 options cannot be honoured:"
    assert dict(item.strip().partition(": ")[::2] for item in items) == {
        "unknown option --frobnicate": "",
        "-q": "'gguf' is not supported; fp8 quantises a model as it loads, and checkpoints in fp8, "
        "compressed-tensors, awq, gptq, modelopt or mxfp4 need no flag",
        "-pp": "'2' is not supported; split the model with --tensor-parallel-size",
        "--enable-lora": "not supported; merge the adapter into the weights, and serve those",
        "--lora-modules": "not supported; merge the adapter into the weights, and serve those",
        "--no-enable-chunked-prefill": "not supported; leave it out: chunks change no bits, and "
        "--max-num-batched-tokens sizes them",
        "--ssl-certfile": "not supported; put a proxy such as nginx in front for that",
        "--kv-transfer-config": "not supported; leave it out: each server does its own prefill",
        "-tp": "'16' is not a whole number from 1 to 8",
        "-sc": "method: 'eagle3' is not supported; use ngram or draft_model. "
        "parallel_drafting: not supported; leave it out",
    }


REFUSED = {
    "two models": ("M --model other", "unexpected argument"),
    "seed": ("M --seed 4294967296", "from 0 to 4294967295"),
    "binary fraction": ("M --max-num-seqs 1.5K", "not a whole number"),
    "draft without a model": ("M -sc.method draft_model", "draft_model needs a model"),
    "too many drafts": ("M -sc.method ngram -sc.num_speculative_tokens 9", "from 1 to 8"),
    "broken JSON": ("M -sc '{method: ngram}'", "is not a JSON object"),
    "empty key": ("M -sc..a 1", "none empty"),
    "keys of a plain flag": ("M --port.a 1", "unknown option --port.a"),
    "grammars in the reasoning": (
        "M --structured-outputs-config.enable_in_reasoning true",
        "enable_in_reasoning: not supported",
    ),
    "origins": ("M --allowed-origins '*'", "not a JSON list of strings"),
    "slip in a flag of vLLM's": ("M --trust-remote-cod", "did you mean --trust-remote-code?"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(lockstep, case):
    line, message = REFUSED[case]
    assert message in parse(lockstep, line, 2)


@pytest.mark.parametrize(
    "line",
    ["generate m a --host", "verify m --seed", "serve m --max", "serve m --n", "serve m --stop"],
)
def test_no_unrelated_flag_is_suggested(lockstep, line):
    assert f"unknown option {line.split()[-1]}\n" in lockstep.run(*line.split(), status=2).stderr


SPECULATION = {
    "JSON": ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, '
             '"prompt_lookup_max": 4}'],
    "a draft model, key by key": ["-sc.model", "DRAFT", "-sc.num_speculative_tokens=3"],
    "three flags": ["--spec-method", "draft_model", "--spec-model", "DRAFT", "--spec-tokens", 3],
}  # fmt: skip


@pytest.mark.parametrize("case", SPECULATION)
def test_speculation_is_turned_on(lockstep, model, case):
    def settings(*flags):
        done = lockstep.run("generate", "--model", model, "a", "--max-tokens", 1, *flags)
        return [line for line in done.stderr.splitlines() if "specul" in line][:1]

    ours = ["--ngram"] if case == "JSON" else ["--draft-model", model]
    theirs = [model if word == "DRAFT" else word for word in SPECULATION[case]]
    assert settings(*theirs) == settings(*ours, "--num-speculative-tokens", 3) != []


def test_structured_outputs_config_sets_the_defaults_for_schemas(lockstep, model):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    config = {"backend": "xgrammar", "disable_any_whitespace": True}
    config["disable_additional_properties"] = True
    requests = [{"prompt": "a", "n": 4, "seed": 1, "structured_outputs": {"json": schema}}]
    plain = lockstep.generate(model, requests, "--max-tokens", 20)
    set_up = lockstep.generate(model, requests, "--structured-outputs-config", json.dumps(config))
    assert {result["text"] for result in set_up} == {'{"a":1}'} != {r["text"] for r in plain}
    assert set_up[0]["fingerprint"] != plain[0]["fingerprint"]


def test_dotted_keys_make_the_json_that_vllm_makes(lockstep, model):
    pieces = {"a.b": "1", "a.c": "32k", "a.d": "x=y", "a.e": '{"f": null}', "a.g+": "p,q"}
    flags = [f"--default_chat_template_kwargs.{key}={value}" for key, value in pieces.items()]
    flags += ["--default-chat-template-kwargs.a.g+", "r", "--chat", "--echo", "--max-tokens", 1]
    template = "{{ a | tojson }}{{ messages[0].content }}"
    text = lockstep.run("generate", model, "!", *flags, "--chat-template", template).stdout
    expected = {"b": 1, "c": 32000, "d": "x=y", "e": {"f": None}, "g": ["p", "q", "r"]}
    assert json.loads(text.partition("!")[0]) == expected


def bearer(key):
    return f"Authorization: Bearer {key}"


def test_vllms_variable_is_the_key(lockstep, model, tmp_path):
    with serve(lockstep, model, tmp_path, env={"VLLM_API_KEY": "secret"}) as server:
        assert server.post(COMPLETIONS, SHORT).status == 401
        assert server.post(COMPLETIONS, SHORT, bearer("secret")).status == 200


@pytest.mark.parametrize("key", ["", "secret\r"], ids=repr)
def test_a_key_that_went_wrong_stops_the_start(lockstep, key):
    assert "VLLM_API_KEY: the value" in parse(lockstep, "M", 2, env={"VLLM_API_KEY": key})


def test_the_seed_makes_each_keys_unseeded_requests_repeat(lockstep, model, tmp_path):
    def replies(seed, keys):
        with serve(lockstep, model, tmp_path, "--seed", seed, "--api-key", "a", "b") as server:
            found = [server.post(COMPLETIONS, SHORT, bearer(key)).json() for key in keys]
            assert server.post(COMPLETIONS, SHORT | {"seed": 5}, bearer("a")).json()["seed"] == 5
        return [(reply["seed"], reply["choices"]) for reply in found]

    first, second = replies(4294967295, "aa")
    again, other_key, again_second = replies(4294967295, "aba")
    assert (again, again_second) == (first, second)
    assert len({first[0], second[0], other_key[0], replies(0, "a")[0][0]}) == 4


CONFIG = """\
# As saved on Windows.
model: {model}
port: 1                      # the command line's counts
max_model_len: 100           # and the variable's
served-model-name: [ignored]
api-key:
  - 0123
  - "-other: key"
allowed-origins: [https://example.org]
trust-remote-code: yes
enable-prefix-caching: false
chat-template:
speculative-config:
  method: ngram
  num_speculative_tokens: 2
default-chat-template-kwargs:
  v: &values [1_000, .5, "1", no, ~, 1.2.3, {{k: x}}]
  again: *values
"""


def test_a_config_file(lockstep, model, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_bytes(CONFIG.format(model=model).replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ["--chat-template", "{{ messages[0].content }}{{ again | tojson }}"]
    env = {"LOCKSTEP_MAX_MODEL_LEN": 200, "VLLM_API_KEY": "gives-way"}
    with serve(lockstep, f"--config={config}", tmp_path, *flags, env=env) as server:
        keys = ["0123", "-other: key", "gives-way"]
        assert [server.get("/v1/models", bearer(key)).status for key in keys] == [200, 200, 401]
        reply = server.get("/v1/models", bearer("0123"), "Origin: https://example.org")
        assert reply.headers["Access-Control-Allow-Origin"] == "https://example.org"
        assert [(m["id"], m["max_model_len"]) for m in reply.json()["data"]] == [("tiny", 200)]

        chat = {"messages": [{"role": "user", "content": ""}]}
        tokens = server.post("/tokenize", chat, bearer("0123")).json()["tokens"]
        text = server.post("/detokenize", {"tokens": tokens}, bearer("0123")).json()["prompt"]
        assert json.loads(text) == [1000, 0.5, "1", False, None, "1.2.3", {"k": "x"}]

        for _ in range(2):
            reply = server.post(COMPLETIONS, SHORT | {"prompt": [7] * 40}, bearer("0123"))
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert "spec_decode_num_draft_tokens_per_pos_total:1" in server.metrics()


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"  a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))
BAD_CONFIGS = {
    "empty": ("# nothing\n", "must hold lines such as"),
    "a command line": ("--port 8000", "must hold lines such as"),
    "a tab": ("hf-overrides:\n\ta: 1", "line 2, column 1"),
    "Latin-1": ("served-model-name: caf\xe9 x", "save it as UTF-8"),
    "two documents": ("port: 1\n---\napi-key: k", "line 3: a second document"),
    "twice": ("port: 1\nhost: h\nport: 2", ":3: port: it is given twice"),
    "a slip": ("api-kye: k", ":1: api-kye: unknown option; did you mean api-key?"),
    "no key": ("api-key:", "api-key: the value is empty"),
    "no keys": ("api-key: []", "api-key: the value is empty"),
    "a missing key": ("api-key: [k, null]", "api-key: item 2 is empty"),
    "a NUL": ('api-key: "a\\0b"', "it takes one plain value"),
    "a list for a number": ("max-num-seqs: [1, 2]", "it takes one plain value"),
    "a switch": ("enforce-eager: maybe", "neither true nor false"),
    "a decimal comma": ("gpu-memory-utilization: 0,9", "'0,9' is not a number"),
    "cannot be honoured": ("\nenable-lora: true", ":2: enable-lora: not supported"),
    "nested files": ("config: other.yaml", "cannot name another"),
    "a key twice": ("speculative-config: {model: a, model: b}", "is repeated"),
    "deep": ("a: " + "[" * 200_000, "deeper than the limit of 32"),
    "endless": ("compilation-config: &a [*a]", "past 32 levels"),
    "huge by aliases": (f"compilation-config:\n  {LAUGHS}", "or 1024 KiB"),
    "many aliases": (f"ignore-patterns: [&a {'x' * 9999}{', *a' * 999}]", "the file past 1024 KiB"),
    "large": ("#" * 300_000, "the limit of 256 KiB"),
}


@pytest.mark.parametrize("case", BAD_CONFIGS)
def test_a_mistake_in_a_config_file_is_named(lockstep, tmp_path, case):
    text, message = BAD_CONFIGS[case]
    (tmp_path / "c.yaml").write_bytes(text.encode("latin-1"))
    log = parse(lockstep, f"M --config {tmp_path}/c.yaml", 2)
    assert message in log and "c.yaml" in log
