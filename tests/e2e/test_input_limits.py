"""Files and flags past the limits of docs/limits.md are refused by name, under caps."""

import json
import os
import shutil
import socket
import struct

import caps
import checkpoints
import pytest
from caps import MIB

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

GIB = 1 << 30


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    variant = checkpoints.Variant(layers=1, hidden=64, heads=1, kv_heads=1, ffn=64, vocab=300)
    return checkpoints.write(variant, tmp_path_factory.mktemp("limits"))


def settings(name, **changes):
    def change(folder):
        checkpoints.write_json(folder / name, json.loads((folder / name).read_text()) | changes)

    return change


def config(**changes):
    return settings("config.json", **changes)


def phi3_small(**changes):
    return config(**checkpoints.make_config(checkpoints.PHI3_SMALL) | changes)


def tokenizer(**changes):
    return settings("tokenizer.json", **changes)


def file(name, start=b"", size=None, instead_of=None):
    """Past `start` it is a hole, which takes no room on the disk."""

    def change(folder):
        (folder / name).write_bytes(start)
        os.truncate(folder / name, size or len(start))
        if instead_of:
            (folder / instead_of).unlink()

    return change


NINE_AXES = {"a": {"dtype": "F16", "shape": [1] * 9, "data_offsets": [0, 2]}}
INDEX = json.dumps({"weight_map": {str(i): str(i) for i in range(4097)}}).encode()

# A change to the model's folder, and words of the error.
FILES = {
    "config.json": (file("config.json", size=64 * GIB), "larger than 64 MiB"),
    "nesting": (file("config.json", b"[" * MIB), "depth"),
    "hidden size": (config(hidden_size=16400), "from 1 to 16384"),
    "layers": (config(num_hidden_layers=1025), "from 1 to 1024"),
    "heads": (config(num_attention_heads=1025), "from 1 to 1024"),
    "head size": (config(head_dim=1024), "head size 1024"),
    "FFN width": (config(intermediate_size=2**18 + 1), "from 1 to 262144"),
    "vocabulary": (config(vocab_size=2**20 + 1), "from 1 to 1048576"),
    "positions": (config(max_position_embeddings=2**24 + 1), "from 1 to 16777216"),
    "EOS ids": (config(eos_token_id=list(range(33))), "more than 32 ids"),
    "unused ids": (phi3_small(dummy_token_indices=[1] * 513), "up to 512 ids"),
    "sparse block": (phi3_small(blocksparse_block_size=4112), "from 16 to 4096"),
    "sparse stride": (phi3_small(blocksparse_vert_stride=65537), "from 1 to 65536"),
    "safetensors header": (
        file("model.safetensors", struct.pack("<Q", 10**8 + 1), GIB),
        "header would have 100000001 bytes",
    ),
    "axes": (file("model.safetensors", checkpoints.pack(NINE_AXES, b"ab")), "bad dtype or shape"),
    "shards": (
        file("model.safetensors.index.json", INDEX, instead_of="model.safetensors"),
        "more than 4096 files",
    ),
    "tokenizer.json": (file("tokenizer.json", size=64 * GIB), "limit of 256 MiB"),
    "token id": (tokenizer(model={"vocab": {"a": 2**20}, "merges": []}), "from 0 to 1048575"),
    "added token": (tokenizer(added_tokens=[{"content": "a" * 1025}]), "at most 1024 bytes"),
    "components": (
        tokenizer(normalizer={"type": "Sequence", "normalizers": [{"type": "NFC"}] * 16}),
        "more than 16 components",
    ),
    "tiktoken token": (
        file("cl100k_base.tiktoken", b"A" * 344 + b" 0", instead_of="tokenizer.json"),
        "up to 256 bytes",
    ),
    "template": (file("chat_template.jinja", size=MIB + 1), "limit of 1 MiB"),
}

# The arguments after the model, with the command first, and words of the error.
FLAGS = {
    "ranks": ("generate a --tp 9", "from 1 to 8"),
    "threads": ("generate a --threads 1025", "from 1 to 1024"),
    "context": ("generate a --max-model-len 16777217", "from 1 to 16777216"),
    "sequences": ("generate a --max-num-seqs 65537", "from 1 to 65536"),
    "tokens of a step": ("generate a --max-num-batched-tokens 1048577", "from 1 to 1048576"),
    "page size": ("generate a --block-size 512", "from 1 to 256"),
    "cache": ("generate a --num-gpu-blocks-override 67108865", "from 1 to 67108864"),
    "drafts": ("generate a --ngram --num-speculative-tokens 9", "from 1 to 8"),
    "heartbeat": ("generate a --heartbeat-timeout 3601", "from 1 to 3600"),
    "workers' start": ("generate a --worker-start-timeout 1048577", "from 1 to 1048576"),
    "names": ("serve --port 0" + " --served-model-name a" * 33, "32"),
    "rows": ("bench --rows " + ",".join(["prefill:1"] * 65), "more than 64 rows"),
}


def refusal(lockstep, *args):
    done = lockstep.run(*args, status=None, prefix=caps.PREFIX)
    assert done.returncode in (1, 2), done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(lockstep, original, tmp_path, name):
    change, words = FILES[name]
    folder = shutil.copytree(original, tmp_path / "model")
    change(folder)
    assert words in refusal(lockstep, "generate", folder, "a", "--chat", *caps.SMALL_CACHE)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_past_a_limit(lockstep, original, name):
    line, words = FLAGS[name]
    command, *flags = line.split()
    assert words in refusal(lockstep, command, original, *flags)


def test_a_workload_past_its_limit(lockstep, original, tmp_path):
    (tmp_path / "rows").write_text("1\t1\n" * 65537)
    assert "65536" in refusal(lockstep, "bench", original, "--workload", tmp_path / "rows")


def test_a_key_file_past_its_limit(lockstep, original, tmp_path):
    file("key", b"0" * 64 + b" " * 192, 64 * GIB)(tmp_path)
    (tmp_path / "key").chmod(0o600)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--workers", "external", "--coordinator", address]
    flags += ["--worker-key-file", tmp_path / "key"]
    assert "64 hexadecimal digits" in refusal(lockstep, "generate", original, "a", *flags)
    (tmp_path / "key").unlink()


def test_a_line_larger_than_the_memory_fails_alone(lockstep, original, tmp_path):
    with open(tmp_path / "lines", "wb") as lines:
        lines.write(b'{"prompt": "')
        lines.seek(caps.MEMORY)
        lines.write(b'"}\n{"prompt": "a", "max_tokens": 1}\n')
    flags = ["--input", tmp_path / "lines", *caps.SMALL_CACHE]
    first, second = map(json.loads, refusal(lockstep, "generate", original, *flags).split("\n")[:2])
    assert "limit of 16 MiB" in first["error"] and len(second["token_ids"]) == 1


def test_a_result_past_its_limit_is_not_resumed(lockstep, original, tmp_path):
    file("results", b'{"id": "', GIB + 1)(tmp_path)
    (tmp_path / "lines").write_text('{"prompt": "a"}')
    flags = ["--input", tmp_path / "lines", "--output", tmp_path / "results", "--resume"]
    assert "line 1 is not a result" in refusal(lockstep, "generate", original, *flags)
