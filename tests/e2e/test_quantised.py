"""Quantised checkpoints give the bits of their decoded twins, on any number of ranks."""

import dataclasses
import functools
import json
import re

import checkpoints
import numpy as np
import pytest
import quantised
from quantised import FORMATS, LAYERS, MODEL, ONE_OF_EACH, RAGGED

SMALL = dataclasses.replace(MODEL, layers=1, heads=2, hidden=128, ffn=256, vocab=304)
FEW_PAGES = "--num-gpu-blocks-override", 64, "--max-num-seqs", 4, "--max-model-len", 256
DUMMY = "--load-format", "dummy", "--skip-tokenizer-init"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """folders("awq") is a checkpoint and its twin."""

    @functools.cache
    def write(name):
        twin = tmp_path_factory.mktemp(f"{name}-twin")
        return quantised.write(name, tmp_path_factory.mktemp(name), twin), twin

    return write


def answer(lockstep, folder, *flags):
    """The fingerprint, and the rest of the results, of prefill and decode."""
    common = {"max_tokens": 4, "seed": 1, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 0}
    requests = [{"prompt": checkpoints.prompt_ids(300, n)} | common for n in (3, 70)]
    if "--activation-dtype" not in flags:  # A twin's are never FP8.
        flags += "--activation-dtype", "model"
    results = lockstep.generate(folder, requests, *FEW_PAGES, *flags)
    (fingerprint,) = {result.pop("fingerprint") for result in results}
    assert all(len(set(result["logprobs"])) == 4 for result in results)
    return fingerprint, results


TWINS = [(name, "bfloat16", 3) for name in FORMATS]
TWINS += [(name, "float16", 1) for name in ONE_OF_EACH]
TWINS += [pytest.param(name, "float32", 2, marks=pytest.mark.cpu) for name in ("awq", "ct-mixed")]


@pytest.mark.parametrize(("name", "dtype", "ranks"), TWINS)
def test_a_checkpoint_has_the_bits_of_its_decoded_twin(lockstep, folders, name, dtype, ranks):
    folder, twin = folders(name)
    _, found = answer(lockstep, folder, "--dtype", dtype, "--tp", ranks)
    assert found == answer(lockstep, twin, "--dtype", dtype)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ct-mixed", "gptq-asymmetric"])
def test_verify_passes_with_leaves_that_cut_groups(lockstep, folders, name):
    lockstep.run("verify", folders(name)[0], "--quick", "--tp", "1,2,3,4,8")


@pytest.mark.parametrize("model", [RAGGED, checkpoints.VARIANTS["gpt2"]], ids=["llama", "gpt2"])
def test_quantising_at_load_rounds_each_row_to_fp8(lockstep, tmp_path, model):
    tensors = checkpoints.make_tensors(model)
    decoded = dict(tensors)
    turn = np.transpose if model.family == "gpt2" else np.asarray
    for name, values in tensors.items():
        if values.ndim == 2 and re.search(LAYERS, name):
            rows = turn(quantised.widen(values))
            decoded[name] = turn(quantised.quantise(rows, quantised.FP8_ROW).decoded)
            turn(values)[5] = turn(decoded[name])[5] = 0  # a row that has no scale
    config = checkpoints.make_config(model)
    folder = quantised.write_folder(tmp_path / "model", model, config, tensors)
    twin = quantised.write_folder(tmp_path / "twin", model, config, decoded)
    flags = "--dtype", "bfloat16"
    alone, split = (answer(lockstep, folder, *flags, "-q", "fp8", "--tp", n) for n in (1, 3))
    assert alone == split
    assert alone[1] == answer(lockstep, twin, *flags)[1]
    assert alone[0] != answer(lockstep, folder, *flags)[0]


def test_the_log_names_the_formats_and_what_stays_unquantised(lockstep, folders):
    flags = "--draft-model", folders("gptq-dynamic")[0], "--max-tokens", 1, *FEW_PAGES
    log = lockstep.run("generate", folders("modelopt-fp8")[0], "Hi", *flags).stderr
    assert "the model's matrices are quantised with modelopt: 14 of FP8 with a scale for" in log
    assert "quantised KV cache" in log
    assert "gptq: 7 of 4-bit integers in groups of 128, 6 of 8-bit integers in groups of" in log


def test_a_quantised_draft_drafts_as_its_twin_does(lockstep, folders, checkpoint):
    """Under rejection sampling the output depends on the draft's bits."""
    target = folders("fp8-block")[0]
    flags = "--dtype", "bfloat16", "--accept", "rejection", "--tp", 2, "--draft-model"
    draft, twin = (answer(lockstep, target, *flags, folder) for folder in folders("awq"))
    assert draft[1] == twin[1]
    at_load = answer(lockstep, target, *flags, folders("awq")[1], "--draft-quantization", "fp8")
    assert at_load[0] != twin[0]


@pytest.mark.parametrize("name", ["fp8-block-ragged", "awq", "ct-nvfp4", "ct-mixed"])
def test_dummy_weights_follow_the_config_and_ignore_the_rank_count(lockstep, folders, name):
    folder, twin = folders(name)
    alone, split = (answer(lockstep, folder, *DUMMY, "--tp", n) for n in (1, 3))
    assert alone == split
    dense = answer(lockstep, twin, *DUMMY)
    assert alone[0] != dense[0] and alone[1] != dense[1]
    # The activations keep their size, so the logits are as flat as dense dummy weights make them.
    means = [np.mean(results[1]["prompt_logprobs"][1:]) for _, results in (alone, dense)]
    assert means[0] == pytest.approx(means[1], abs=0.5)


def write_changed(folder, name, change):
    f = dataclasses.replace(FORMATS[name], model=SMALL, spare={})
    tensors = {key: values.copy() for key, values in quantised.make_tensors(f)[0].items()}
    change(tensors)
    checkpoints.write_weights(quantised.write(f, folder), tensors)
    return folder


def put(part, value, at=-1):
    def change(tensors):
        values = tensors[f"{DOWN}.{part}"].reshape(-1)
        values.view(np.uint8 if values.dtype.kind == "V" else values.dtype)[at] = value

    return change


def edit(part, change):
    return lambda tensors: tensors.update({f"{DOWN}.{part}": change(tensors.get(f"{DOWN}.{part}"))})


def drop(part):
    return lambda tensors: tensors.pop(f"{DOWN}.{part}")


CHANGES = {
    "a code": ("awq", put("qweight", 0)),
    "a scale": ("awq", put("scales", 1)),
    "a zero point": ("awq", put("qzeros", 0)),
    "a global scale": ("ct-nvfp4", put("weight_global_scale", 1000)),
}


@pytest.mark.parametrize("what", CHANGES)
def test_every_stored_value_is_in_the_fingerprint(lockstep, tmp_path, what):
    name, change = CHANGES[what]
    usual = answer(lockstep, write_changed(tmp_path, name, lambda _: None))
    changed = answer(lockstep, write_changed(tmp_path, name, change))
    assert changed[0] != usual[0]


# name: (the format, the damage, what the error must say)
DAMAGED = {
    "no scale": ("fp8-tensor", drop("weight_scale"), "weight_scale is missing"),
    "no zero points": ("ct-int4-asymmetric", drop("weight_zero_point"), "zero_point is missing"),
    "no global scale": ("modelopt-nvfp4", drop("weight_scale_2"), "weight_scale_2 is missing"),
    "too few scales": ("ct-int4", edit("weight_scale", lambda x: x[:, :1]), "calls for [128, 2]"),
    "scales turned": ("awq", edit("scales", np.transpose), "scales has shape [128, 2]"),
    "codes turned": ("gptq", edit("qweight", np.transpose), "qweight has shape [128, 32]"),
    "integer scales": (
        "gptq",
        edit("scales", lambda x: x.astype(np.int32)),
        "I32, but config.json calls for F32, BF16",
    ),
    "other codes": ("fp8-block", edit("weight", lambda x: x.view(np.int8)), "calls for F8_E4M3"),
    "infinite scale": ("awq", put("scales", np.inf), "scales has a scale that is not finite"),
    "NaN scale": ("ct-nvfp4", put("weight_scale", 0x7F), "weight_scale has a scale that is not"),
    "NaN exponent": ("ct-mxfp4", put("weight_scale", 255), "weight_scale has a scale that is not"),
    "global scale of 0": ("ct-nvfp4", put("weight_global_scale", 0), "is 0, which cannot be"),
    "NaN code": ("fp8-block", put("weight", 0xFF), "weight has a weight that is NaN"),
    "hidden act-order": ("gptq", put("g_idx", 0), "g_idx: act-order with groups is not"),
    "hidden zero points": (
        "ct-int4",
        edit("weight_zero_point", lambda _: np.ones((16, 2), np.int32)),
        "config.json calls for symmetric weights",
    ),
    "smoothing": ("awq", edit("pre_quant_scale", lambda _: quantised.ONE), "has no place"),
    "a real bias": ("gptq", edit("bias", lambda _: np.ones(128, np.float16)), "has no place"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_is_refused_by_name(lockstep, tmp_path, damage):
    name, change, words = DAMAGED[damage]
    done = lockstep.run("generate", write_changed(tmp_path, name, change), "Hi", status=1)
    assert done.stdout == "" and done.stderr.count("error:") == 1
    assert DOWN in done.stderr and words in done.stderr


def test_a_weight_that_is_not_finite_cannot_be_quantised(lockstep, tmp_path):
    tensors = checkpoints.make_tensors(SMALL)
    tensors[f"{DOWN}.weight"][7, 200] = 0x7F80
    quantised.write_folder(tmp_path, SMALL, checkpoints.make_config(SMALL), tensors)
    done = lockstep.run("generate", tmp_path, "Hi", "-q", "fp8", "--tp", 2, status=1)
    assert f"{DOWN}.weight has a weight that is not finite" in done.stderr


def test_the_flag_must_agree_with_the_checkpoint(lockstep, folders):
    folder, twin = folders("awq")
    assert answer(lockstep, folder, "-q", "awq_marlin") == answer(lockstep, folder)
    for model, name, words in [
        (folder, "fp8", "already quantised, with awq"),
        (twin, "awq", "this one is not quantised"),
    ]:
        assert words in lockstep.run("generate", model, "Hi", "-q", name, status=None).stderr


def test_the_tensors_overrule_the_list_of_exceptions(lockstep, tmp_path):
    f = dataclasses.replace(FORMATS["awq"], model=SMALL)
    f = dataclasses.replace(f, schemes={"o_proj": None} | f.schemes)
    usual = answer(lockstep, quantised.write(f, tmp_path))
    overrides = {"quantization_config": f.config | {"modules_to_not_convert": ["mlp"]}}
    assert answer(lockstep, tmp_path, "--hf-overrides", json.dumps(overrides)) == usual


# The embedding's tensors would fit the layers' scheme too.
SECOND_SCHEMES = {
    "zero points": dataclasses.replace(
        quantised.gptq(4, 128, True, SMALL, dynamic={".*embed_tokens": {"sym": False}}),
        schemes={"embed": FORMATS["awq"].schemes[LAYERS]} | FORMATS["gptq"].schemes,
    ),
    "global scale": quantised.compressed(
        "mixed-precision",
        {LAYERS: quantised.MXFP4, "embed": dataclasses.replace(quantised.NVFP4, group=32)},
        SMALL,
    ),
}


@pytest.mark.parametrize("f", SECOND_SCHEMES.values(), ids=SECOND_SCHEMES)
def test_an_embedding_takes_the_scheme_that_reads_all_of_its_tensors(lockstep, tmp_path, f):
    folder = quantised.write(f, tmp_path / "model", tmp_path)
    flags = "--dtype", "bfloat16"
    assert answer(lockstep, folder, *flags)[1] == answer(lockstep, tmp_path, *flags)[1]


def test_a_mixture_may_be_listed_in_modelopts_file_alone(lockstep, tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    listed = settings | {"quantized_layers": {"*_proj": {"quant_algo": "FP8"}}}
    f = dataclasses.replace(FORMATS["modelopt-fp8"], config=listed, model=SMALL, spare={})
    usual = answer(lockstep, quantised.write(f, tmp_path))
    overrides = json.dumps({"quantization_config": settings})
    assert answer(lockstep, tmp_path, "--hf-overrides", overrides) == usual
