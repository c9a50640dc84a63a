"""Checkpoints that are damaged, which must be refused by name, or merely unusual."""

import dataclasses
import json
import os
import struct

import checkpoints
import numpy as np
import pytest

SMALL = checkpoints.Variant(heads=2, ffn=64, vocab=300)
TIED = dataclasses.replace(SMALL, tied=True)
GPT2 = dataclasses.replace(checkpoints.VARIANTS["gpt2"], vocab=300, positions=32)
SHARDED = dataclasses.replace(SMALL, files=3)

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"
EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def edit_bytes(change, name=WEIGHTS):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def edit_json(change, name="config.json"):
    def edit(data):
        value = json.loads(data)
        change(value)
        return json.dumps(value).encode()

    return edit_bytes(edit, name)


def edit_header(change):
    def edit(data):
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        change(header)
        return checkpoints.pack(header, data[end:])

    return edit_bytes(edit)


def edit_tensors(change, variant=SMALL):
    def edit(folder):
        tensors = checkpoints.make_tensors(variant)
        change(tensors)
        checkpoints.write_weights(folder, tensors)

    return edit


def entry(**fields):
    return edit_header(lambda header: header[UP].update(fields))


def config(**fields):
    return edit_json(lambda value: value.update(fields))


def placed(file):
    return edit_json(lambda index: index["weight_map"].update({EMBEDDING: file}), INDEX)


def remove(name):
    return lambda folder: (folder / name).unlink()


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def fifo(folder):
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)


# name: (the damage, what the error must say)
DAMAGED = {
    "empty": (edit_bytes(lambda data: b""), WEIGHTS, "is empty"),
    "cut in the length": (edit_bytes(lambda data: data[:5]), WEIGHTS, "truncated"),
    "cut in the header": (edit_bytes(lambda data: data[:100]), WEIGHTS, "truncated"),
    "last byte lost": (edit_bytes(lambda data: data[:-1]), WEIGHTS, "truncated", "lm_head.weight"),
    "bytes appended": (edit_bytes(lambda data: data + b"xy"), WEIGHTS, "2 bytes follow"),
    "a web page": (edit_bytes(lambda data: b"<!doctype html>"), WEIGHTS, "not a safetensors"),
    "Git LFS pointer": (edit_bytes(lambda data: LFS_POINTER), WEIGHTS, "git lfs pull"),
    "header not JSON": (edit_bytes(lambda d: d[:8] + b"?" + d[9:]), WEIGHTS, "header is damaged"),
    "no tensors": (edit_bytes(lambda data: checkpoints.pack({}, b"")), WEIGHTS, "no tensors"),
    "a FIFO": (fifo, WEIGHTS, "not a regular file"),
    "offsets reversed": (entry(data_offsets=[8, 0]), WEIGHTS, UP, "bad data_offsets"),
    "offset negative": (entry(data_offsets=[-4, 4]), WEIGHTS, UP, "bad data_offsets"),
    "offsets overlap": (entry(data_offsets=[4, 4 + 4 * 64 * 128]), WEIGHTS, UP, "overlap"),
    "shape against size": (entry(shape=[65, 128]), WEIGHTS, UP, "does not match its shape"),
    "shape that wraps": (entry(shape=[2**62 + 64, 128]), WEIGHTS, UP, "does not match its shape"),
    "no dtype": (entry(dtype=None), WEIGHTS, UP, "bad dtype"),
    "transposed": (entry(shape=[128, 64]), UP, "[128, 64], but config.json calls for [64, 128]"),
    "quantised tensor": (edit_tensors(lambda t: t.update({UP: t[UP].astype(np.int8)})), UP, "I8"),
    "missing tensor": (edit_tensors(lambda t: t.pop(UP)), WEIGHTS, f"lacks tensor {UP}"),
    "untied, no head": (edit_tensors(lambda t: t.pop("lm_head.weight")), "lm_head.weight", "tie_"),
    "undeclared bias": (
        edit_tensors(lambda t: t.update({UP.replace("weight", "bias"): t[UP][:, 0]})),
        "up_proj.bias has no place",
    ),
    "config has fewer layers": (config(num_hidden_layers=1), "model.layers.1.", "has no place"),
    "config has more layers": (config(num_hidden_layers=3), "lacks tensor model.layers.2."),
    "config has another vocabulary": (config(vocab_size=301), EMBEDDING, "[301, 128]"),
    "quantised": (config(quantization_config={"quant_method": "hqq"}), '"hqq" is not'),
    "unknown architecture": (config(model_type="t5"), "t5 is not supported", "LlamaForCausalLM"),
    "no config": (remove("config.json"), "has no config.json"),
    "no weights": (remove(WEIGHTS), WEIGHTS, "--load-format dummy"),
    "pickle only": (rename(WEIGHTS, "pytorch_model.bin"), "only pickled weights"),
    "GGUF only": (rename(WEIGHTS, "tiny.gguf"), "GGUF"),
}
DAMAGED_SHARDS = {
    "missing shard": (remove(SHARD), f"{SHARD} is missing"),
    "truncated shard": (edit_bytes(lambda data: data[:-9], SHARD), SHARD, "truncated"),
    "missing index": (remove(INDEX), f"no {INDEX}"),
    "no weight_map": (edit_json(dict.clear, INDEX), INDEX, "no weight_map"),
    "tensor in another shard": (placed(SHARD), f"{SHARD} lacks tensor {EMBEDDING}"),
    "shard above the folder": (placed(f"../{SHARD}"), EMBEDDING, "not a file inside the folder"),
    "absolute shard": (placed(f"/{SHARD}"), EMBEDDING, "not a file inside the folder"),
}


@pytest.mark.parametrize("name", DAMAGED | DAMAGED_SHARDS)
def test_damage_is_named(lockstep, tmp_path, name):
    damage, *words = (DAMAGED | DAMAGED_SHARDS)[name]
    folder = checkpoints.write(SMALL if name in DAMAGED else SHARDED, tmp_path / "m")
    damage(folder)
    done = lockstep.run("generate", folder, "Hi", "--tp", 2, status=1, timeout=60)
    assert done.stdout == ""
    assert done.stderr.count("error:") == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def add(name, source):
    return lambda tensors: tensors.update({name: tensors[source][::-1]})


def widen(name):
    return lambda tensors: tensors.update({name: tensors[name].astype(np.float32)})


# name: (the model, a change to its tensors that must not change its output)
HARMLESS = {
    "tied, and ships a head": (TIED, lambda t: t.update({"lm_head.weight": t[EMBEDDING]})),
    "tied, under the head's name": (TIED, lambda t: t.update({"lm_head.weight": t.pop(EMBEDDING)})),
    "RoPE buffer": (TIED, add("model.layers.0.self_attn.rotary_emb.inv_freq", "model.norm.weight")),
    "value head": (TIED, add("v_head.weight", "model.norm.weight")),
    "GPT-2's mask": (GPT2, add("transformer.h.0.attn.bias", "transformer.ln_f.bias")),
    "mixed dtypes": (
        dataclasses.replace(SMALL, dtype="float16"),
        widen("model.layers.1.self_attn.k_proj.weight"),
    ),
}
REQUEST = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "seed": 0}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_differences_change_nothing(lockstep, tmp_path, name):
    variant, change = HARMLESS[name]
    folder = checkpoints.write(variant, tmp_path)
    (usual,) = lockstep.generate(folder, [REQUEST])
    edit_tensors(change, variant)(folder)
    (found,) = lockstep.generate(folder, [REQUEST])
    if name == "mixed dtypes":  # The stored bytes are others.
        assert found.pop("fingerprint") != usual.pop("fingerprint")
    assert found == usual


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_a_head_that_was_trained_apart_is_used(lockstep, tmp_path, name):
    """transformers unties the two when both are stored and differ."""
    variant = dataclasses.replace(checkpoints.VARIANTS[name], tied=False, vocab=300)
    folder = checkpoints.write(variant, tmp_path)
    untied = lockstep.generate(folder, [REQUEST])
    config(tie_word_embeddings=True)(folder)
    done = lockstep.run("generate", folder, "--input", "-", "--tp", 2, input=json.dumps(REQUEST))
    assert [json.loads(done.stdout)] == untied
    assert done.stderr.count("using the stored lm_head.weight") == 1


def test_a_trained_head_under_a_wrappers_name_is_not_lost(lockstep, tmp_path):
    folder = checkpoints.write(TIED, tmp_path)
    edit_tensors(add("lm_head._orig_mod.weight", EMBEDDING), TIED)(folder)
    done = lockstep.run("generate", folder, "Hi", status=1)
    assert "lm_head._orig_mod.weight would be ignored" in done.stderr


def test_eos_listed_only_in_generation_config_stops(lockstep, tmp_path):
    folder = checkpoints.write(SMALL, tmp_path)
    tokens = lockstep.generate(folder, [REQUEST])[0]["token_ids"]
    checkpoints.write_json(folder / "generation_config.json", {"eos_token_id": [299, tokens[2]]})
    stopped, ignored = lockstep.generate(folder, [REQUEST, REQUEST | {"ignore_eos": True}])
    assert stopped["token_ids"] == tokens[: tokens.index(tokens[2]) + 1]
    assert stopped["finish_reason"] == "stop"
    assert ignored["token_ids"] == tokens


@pytest.mark.parametrize("name", ["llama-9-heads", "gpt2", "qwen3", "bloom", "phi3small"])
def test_dummy_weights_need_only_the_config_and_ignore_the_rank_count(lockstep, tmp_path, name):
    checkpoints.write_json(
        tmp_path / "config.json", checkpoints.make_config(checkpoints.VARIANTS[name])
    )
    flags = "--load-format", "dummy", "--skip-tokenizer-init"
    one, three = (lockstep.generate(tmp_path, [REQUEST], *flags, "--tp", tp) for tp in (1, 3))
    assert one == three
    assert len(set(one[0]["logprobs"])) == REQUEST["max_tokens"]


def test_a_llama_2_folder_as_it_was_first_published(lockstep, tmp_path):
    """Its pretraining_tp only records how it was trained, and it may lack tokenizer.json."""
    variant = dataclasses.replace(SMALL, kv_heads=SMALL.heads, dtype="float16")
    folder = checkpoints.write(variant, tmp_path)
    usual = lockstep.generate(folder, [REQUEST], "--skip-tokenizer-init")
    absent = dict.fromkeys(["num_key_value_heads", "head_dim", "rope_scaling"])
    edit_json(lambda config: config.update(absent, pretraining_tp=2, pad_token_id=-1))(folder)
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    assert lockstep.generate(folder, [REQUEST], "--skip-tokenizer-init") == usual
    refusal = lockstep.run("generate", folder, "Hi", status=1).stderr
    assert "has no tokenizer.json; write one with transformers' save_pretrained" in refusal
