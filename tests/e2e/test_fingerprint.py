"""The fingerprint changes with all that a result depends on, and with nothing else."""

import dataclasses
import json
import re

import checkpoints
import pytest

# The embedding is more than one of the blocks that are hashed apart.
MODEL = checkpoints.Variant(heads=2, ffn=64, vocab=20_000, tied=True)


def flip_a_weight(at):
    def edit(folder):
        path = folder / "model.safetensors"
        data = bytearray(path.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        embedding = json.loads(data[8:start])["model.embed_tokens.weight"]
        data[start + embedding["data_offsets"][0] + at] ^= 1
        path.write_bytes(data)

    return edit


def update(name, **settings):
    def edit(folder):
        path = folder / name
        old = json.loads(path.read_text()) if path.exists() else {}
        checkpoints.write_json(path, old | settings)

    return edit


def fingerprint(lockstep, folder, edit=None, flags=(), files=1):
    checkpoints.write(dataclasses.replace(MODEL, files=files), folder)
    if edit:
        edit(folder)
    done = lockstep.run("generate", folder, "Hi", "--max-tokens", 1, *flags)
    return re.search(r"fingerprint (fp_[0-9a-f]{16})", done.stderr)[1]


@pytest.fixture(scope="module")
def usual(lockstep, tmp_path_factory):
    return fingerprint(lockstep, tmp_path_factory.mktemp("usual"))


CHANGES = {
    "one bit of a weight": {"edit": flip_a_weight(1_000_000)},
    "one bit in a later block": {"edit": flip_a_weight(9_000_000)},
    "the norm's epsilon": {"edit": update("config.json", rms_norm_eps=0.5)},
    "a sampling default": {"edit": update("generation_config.json", temperature=0.25)},
    "an EOS token": {"edit": update("generation_config.json", eos_token_id=[7])},
    "the tokenizer": {"edit": update("tokenizer.json", normalizer={"type": "NFKC"})},
    "the chat template": {"flags": ["--chat-template", "{{ messages[0].content }}"]},
    "the template's defaults": {"flags": ["--default-chat-template-kwargs", '{"a": 1}']},
    "the dtype": {"flags": ["--dtype", "float16"]},
    "dummy weights": {"flags": ["--load-format", "dummy"]},
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_changes_with(lockstep, usual, tmp_path, name):
    assert fingerprint(lockstep, tmp_path, **CHANGES[name]) != usual


def test_it_ignores_files_ranks_scheduling_and_the_date(lockstep, usual, tmp_path):
    flags = ["--tp", 3, "--block-size", 32, "--max-num-seqs", 2, "--enforce-eager"]
    flags += ["--chat-template-date", "2025-01-31"]  # It counts only in replies that use it.
    assert fingerprint(lockstep, tmp_path, flags=flags, files=3) == usual
