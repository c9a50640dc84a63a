"""The settings of a model's configs are in force, and so are the flags that change them."""

import dataclasses
import json
import re
import shutil

import checkpoints
import pytest

MODEL = checkpoints.Variant("qwen2", heads=2, ffn=64, vocab=300)
PLAIN = {"prompt": [5, 6, 7], "max_tokens": 6, "seed": 0}
GREEDY = PLAIN | {"temperature": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GENERATION = "generation_config.json"


@dataclasses.dataclass
class Run:
    results: list
    log: str

    @property
    def outputs(self):
        return [(result["token_ids"], result["logprobs"]) for result in self.results]

    @property
    def fingerprint(self):
        return re.search(r"fingerprint (fp_\w+)", self.log)[1]


@pytest.fixture(scope="module")
def run(lockstep, tmp_path_factory):
    """Runs requests on MODEL, with `config` merged into its config.json."""

    def run(requests, *flags, config=None, generation=None, status=0):
        folder = tmp_path_factory.mktemp("model")
        checkpoints.write(checkpoints.changed(MODEL, **config or {}), folder)
        if generation:
            checkpoints.write_json(folder / GENERATION, generation)
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        done = lockstep.run("generate", folder, "--input", "-", *flags, input=lines, status=status)
        return Run([json.loads(line) for line in done.stdout.splitlines()], done.stderr)

    return run


@pytest.fixture(scope="module")
def usual(run):
    found = run([PLAIN, GREEDY])
    assert found.outputs[0] != found.outputs[1]
    return found


# config.json


def test_a_class_that_training_renamed_runs_by_its_model_type(run, usual):
    found = run([PLAIN, GREEDY], config={"architectures": ["FSDPQwen2ForCausalLM"]})
    assert (found.outputs, found.fingerprint) == (usual.outputs, usual.fingerprint)


def test_dual_chunk_attention_caps_the_context(run, usual):
    chunks = {"chunk_size": 64, "local_size": 8, "original_max_position_embeddings": 64}
    config = {"max_position_embeddings": 1_010_000, "dual_chunk_attention_config": chunks}
    found = run([PLAIN, {"prompt": [1] * 65}], config=config, status=1)
    assert found.results[0]["logprobs"] == usual.results[0]["logprobs"]
    assert "64" in json.dumps(found.results[1]["error"])
    assert "the context is at most 64 tokens, the length that the model was trained on" in found.log
    refusal = run([PLAIN], "--max-model-len", 65, config=config, status=None).log
    assert "config allows at most 64" in refusal


def test_scaling_that_would_drop_rope_theta_is_refused(run):
    config = {"rope_theta": None, "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}
    log = run([PLAIN], config=config, status=1).log
    assert "move the fields of rope_scaling into rope_parameters" in log


def test_a_field_that_a_later_one_hides_is_named(lockstep, tmp_path):
    path = checkpoints.write(MODEL, tmp_path) / "config.json"
    path.write_text(path.read_text().replace("{", '{"rms_norm_eps": 0.5,', 1))
    log = lockstep.run("generate", tmp_path, "Hi", "--max-tokens", 1).stderr
    assert re.search(r"config.json: line \d+: .*rms_norm_eps.*only the last one counts", log)


def test_hf_overrides_act_as_an_edit_of_the_file(run, usual):
    edited = run([PLAIN], config={"rope_theta": 1e6, "rope_scaling": YARN})
    config = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    flags = "--hf-overrides", json.dumps({"rope_scaling": YARN}), "--tp", 2
    found = run([PLAIN], *flags, config=config)
    assert (found.outputs, found.fingerprint) == (edited.outputs, edited.fingerprint)
    assert found.outputs[0] != usual.outputs[0]


@pytest.mark.parametrize("flag", ["--hf-overrides", "--override-generation-config"])
@pytest.mark.parametrize("text", ["[]", "{'a': 1}", '{"a": 1, "a": 2}'])
def test_overrides_must_be_an_object(lockstep, flag, text):
    log = lockstep.run("generate", "nowhere", "Hi", flag, text, status=2).stderr
    assert f"{flag} must be a JSON object" in log


@pytest.mark.parametrize(
    ("flag", "fields", "meant"),
    [
        ("--hf-overrides", {"max_position_embedding": 64}, "max_position_embeddings"),
        ("--hf-overrides", {"rope_scalling": YARN}, "rope_scaling"),
        ("--hf-overrides", {"rope_scaling": YARN | {"beta_fats": 8}}, "beta_fast"),
        ("--override-generation-config", {"temprature": 0}, "temperature"),
    ],
)
def test_a_misspelt_override_is_refused(run, flag, fields, meant):
    assert f"did you mean '{meant}'?" in run([PLAIN], flag, json.dumps(fields), status=1).log


def test_an_override_that_is_no_slip_passes(run, usual):
    found = run([PLAIN], "--hf-overrides", '{"sep_token_id": 1, "notes": "mine"}')
    assert found.fingerprint == usual.fingerprint


@pytest.mark.parametrize(("text", "context"), [("-1", 2048), ("auto", 2048), ("1.5k", 1500)])
def test_max_model_len_as_vllm_spells_it(run, text, context):
    assert f"context {context}\n" in run([PLAIN], "--max-model-len", text).log


# generation_config.json


@pytest.mark.parametrize("file", ["generation", "config"])
def test_do_sample_false_makes_greedy_the_default(run, usual, file):
    """Old models have it in config.json."""
    settings = {"do_sample": False, "temperature": 0.6}
    found = run([PLAIN, PLAIN | {"temperature": 1}], **{file: settings})
    assert found.outputs == usual.outputs[::-1]
    assert "sampling defaults: temperature 0 (greedy)\n" in found.log
    assert found.fingerprint != usual.fingerprint


def test_defaults_act_as_the_fields_of_a_request(run, usual):
    shared = {"top_k": 40, "presence_penalty": 1.5, "frequency_penalty": -2}
    shared |= {"skip_special_tokens": False}
    ending = {"prompt": [5], "seed": 0, "logit_bias": {298: 100}}
    requests = [PLAIN | {"max_tokens": 40, "ignore_eos": True}, ending]
    found = run(requests, generation=shared | {"max_new_tokens": 3})
    asked = run([requests[0] | shared, ending | shared | {"max_tokens": 3}])
    assert found.outputs == asked.outputs
    assert found.results[1]["text"] == "<s>" * 3
    assert "temperature 1, top_k 40, frequency_penalty -2, presence_penalty 1.5" in found.log


def test_lengths_biases_and_stop_strings_are_defaults_too(run, usual):
    """Token 20 ends the output, and the bias would make it the first."""
    settings = {"eos_token_id": 20, "min_new_tokens": 3}
    settings |= {"sequence_bias": [[[20], -9.0], [[5, 6], 1.0], [[20], 100.0]]}
    requests = [
        PLAIN,
        PLAIN | {"min_tokens": 0},
        PLAIN | {"max_tokens": 2},
        PLAIN | {"logit_bias": {}},
    ]
    found = run([*requests, {"prompt": [1] * 3000}], generation=settings, status=1)
    start = usual.results[0]["token_ids"]
    expected = [[*start[:3], 20], [20], start[:2], start]
    assert [result["token_ids"] for result in found.results[:4]] == expected
    assert "maximum context length" in json.dumps(found.results[4]["error"])
    assert "does not apply the 1 of sequence_bias that have several tokens" in found.log

    letter = PLAIN | {"logit_bias": {97: 100}}
    stop = run([letter | {"max_tokens": 2}]).results[0]["text"]
    found = run([letter, letter | {"stop": "unseen"}], generation={"stop_strings": ["?!", stop]})
    assert [result.get("stop_reason") for result in found.results] == [stop, None]
    assert found.fingerprint != usual.fingerprint


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_strings": [""]},
        {"stop_strings": [1]},
        {"stop_strings": ["a"] * 65},
        {"stop_strings": "a" * 4096},
        {"sequence_bias": {"5": 1.0}},
        {"sequence_bias": [[5, 1.0]]},
        {"min_new_tokens": -1},
    ],
)
def test_a_default_that_cannot_be_read_is_refused(run, settings):
    assert f"{GENERATION}: {next(iter(settings))}" in run([], generation=settings, status=1).log


def test_a_peft_adapter_is_refused_unless_it_is_to_be_ignored(lockstep, tmp_path):
    checkpoints.write(MODEL, tmp_path)
    expected = lockstep.generate(tmp_path, [PLAIN])
    checkpoints.write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    assert "merge_and_unload" in lockstep.run("generate", tmp_path, "a", status=1).stderr
    assert lockstep.generate(tmp_path, [PLAIN], "--ignore-adapter") == expected


def test_fields_that_are_not_applied_are_named(run):
    neutral = {"transformers_version": "5.0", "typical_p": 1.0, "use_cache": True, "top_h": None}
    log = run([PLAIN], generation=neutral | {"num_beams": 4, "top_a": 1}).log
    assert f"{GENERATION}: Lockstep does not apply num_beams, top_a\n" in log


@pytest.mark.parametrize("flags", [(), ("--tp", 2, "--ngram", "--accept", "rejection")])
def test_suppressed_tokens_keep_their_scores_and_are_never_sampled(run, usual, flags):
    """The bias makes the order of preference 10, 11, 12, 13."""
    request = GREEDY | {"logit_bias": {10: 100, 11: 75, 12: 50, 13: 25}, "logprobs": 3}
    scored = {"prompt": [5, 10, 11, 12], "max_tokens": 0, "prompt_logprobs": 2, "seed": 0}
    requests = [request, request | {"temperature": 1, "prompt": [10] * 8}, scored]
    settings = {"suppress_tokens": [10], "bad_words_ids": [[11]], "begin_suppress_tokens": [12]}
    found, free = run(requests, *flags, generation=settings), run(requests, *flags)
    assert [result["token_ids"] for result in found.results[:2]] == [[13] + [12] * 5] * 2
    assert found.results[0]["top_logprobs"][0] == free.results[0]["top_logprobs"][0]
    assert found.results[2]["prompt_logprobs"] == free.results[2]["prompt_logprobs"]
    assert found.fingerprint != free.fingerprint


def test_generation_config_vllm_keeps_only_the_eos_ids(run, usual):
    tokens = usual.outputs[0][0]
    settings = {"do_sample": False, "suppress_tokens": tokens[:1], "eos_token_id": tokens[2]}
    found = run([PLAIN], "--generation-config", "vllm", generation=settings)
    assert found.outputs[0][0] == tokens[: tokens.index(tokens[2]) + 1]


def test_a_folder_replaces_the_models_generation_config(run, usual, tmp_path):
    assert "takes auto, vllm or a folder" in run([], "--generation-config", tmp_path, status=1).log
    checkpoints.write_json(tmp_path / GENERATION, {"max_new_tokens": 4})
    found = run([PLAIN], "--generation-config", tmp_path, generation={"do_sample": False})
    assert found.outputs[0][0] == usual.outputs[0][0][:4]


def test_an_override_wins_over_the_file_and_its_length_is_a_limit(run, usual):
    flags = "--override-generation-config", '{"temperature": 1, "max_new_tokens": 4}'
    found = run([PLAIN], *flags, generation={"do_sample": False, "temperature": 0.1})
    assert found.outputs[0][0] == usual.outputs[0][0][:4]
    assert found.results[0]["finish_reason"] == "length"


# --tokenizer


def test_the_tokenizer_and_the_template_come_from_another_folder(lockstep, tmp_path):
    whole = checkpoints.write(MODEL, tmp_path / "whole")
    bare = checkpoints.write(MODEL, tmp_path / "bare", tokenizer=False)
    apart = shutil.copytree(
        whole, tmp_path / "apart", ignore=shutil.ignore_patterns("*.safetensors")
    )
    chat = [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 0}]
    assert lockstep.generate(bare, chat, "--tokenizer", apart) == lockstep.generate(whole, chat)
