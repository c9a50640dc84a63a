"""Every seeded model's tokens and log-probabilities, against a record of their bits.

The other same-bits tests compare a build with itself, so they would miss a refactoring that changed
every answer. A commit that means to change bits rewrites the record, and says why:

    tests/run tests/e2e/test_recorded_bits.py --record-bits

Bits are promised for one kind of device, so each has its own record.
"""

import json
import re
from pathlib import Path

import checkpoints
import pytest
import xxhash

RECORDS = Path(__file__).resolve().parents[1] / "data" / "bits"
CASES = [(name, "bfloat16") for name in checkpoints.VARIANTS]
CASES += [(name, "float16") for name in ("llama", "gpt2", "phi3small")]
CASES += [pytest.param(name, "float32", marks=pytest.mark.cpu) for name in ("llama", "bloom")]
SAMPLERS = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 3},
    {"min_p": 0.01, "frequency_penalty": 0.5, "presence_penalty": 0.2, "min_tokens": 2, "n": 2},
]
FIELDS = ("token_ids", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")

pytestmark = pytest.mark.slow


def requests(variant):
    lengths = (37, variant.prompt_lengths[-1], 1)
    common = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
    return [
        {"prompt": checkpoints.prompt_ids(variant.vocab, length)} | common | sampler
        for length, sampler in zip(lengths, SAMPLERS, strict=True)
    ]


def digests(output):
    """Results print each float with the digits that tell it from all others."""
    results = [json.loads(line) for line in output.splitlines()]
    texts = [json.dumps([result.get(field) for field in FIELDS]) for result in results]
    return " ".join(xxhash.xxh32_hexdigest(text.encode()) for text in texts)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_bits_are_those_on_record(lockstep, checkpoint, request, name, dtype):
    variant, key = checkpoints.VARIANTS[name], f"{name} {dtype}"
    lines = "".join(json.dumps(r) + "\n" for r in requests(variant))
    flags = ["--dtype", dtype, "--num-gpu-blocks-override", 256, "--max-num-seqs", 8]
    flags += checkpoints.context_flags(variant)
    done = lockstep.run("generate", checkpoint(name), "--input", "-", *flags, input=lines)
    device = re.search(r"CPU \([^)]+\)|NVIDIA [^,]+, CUDA [\d.]+\d", done.stderr)[0]
    path = RECORDS / ("-".join(re.findall(r"[\w.]+", device.lower())) + ".json")
    record = json.loads(path.read_text()) if path.exists() else {}
    if request.config.getoption("--record-bits"):
        record[key] = digests(done.stdout)
        path.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
    if not record:
        pytest.skip(f"no bits are on record for {device}")
    assert digests(done.stdout) == record[key]
