"""`verify` at every size, for each quantised format and mode, and for Mistral 3.

It takes a quarter of an hour, so tests/exhaustive.txt lists the whole file.
"""

from dataclasses import replace

import checkpoints
import pytest
import quantised
from quantised import FORMATS
from test_fp8_activations import FP8 as FP8_ACTIVATIONS
from test_fp8_cache import by_head  # noqa: F401
from test_verify import by_size, table

pytestmark = pytest.mark.slow

UNQUANTISED = "--activation-dtype", "model"
FP8_CACHE = "--kv-cache-dtype", "fp8"


def check(lockstep, folder, *flags):
    """Returns the log."""
    sizes = "--tp", "1,2,3,4,8"
    done = lockstep.run("verify", folder, "--quick", "--dtype", "bfloat16", *sizes, *flags)
    rows = table(done)
    assert rows["1 rank"] == "baseline"
    assert [rows[name] for name in by_size([2, 3, 4, 8], "")] == ["same"] * 4
    return done.stderr


def takes_fp8_activations(f):
    return any(s and (s.type, s.bits) == ("float", 8) and s.group != 32 for s in f.schemes.values())


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(lockstep, tmp_path, name):
    log = check(lockstep, quantised.write(name, tmp_path), *UNQUANTISED)
    assert "matrices are quantised with" in log


@pytest.mark.parametrize("name", ["ct-int4-asymmetric", "ct-mxfp4", "ct-mxfp8", "gptq-v2"])
def test_heads_that_cut_groups_of_32(lockstep, tmp_path, name):
    """An FFN's leaves are whole tiles of 64, so only attention's can cut such a group."""
    f = replace(FORMATS[name], model=replace(quantised.MODEL, heads=8, head_dim=80))
    check(lockstep, quantised.write(f, tmp_path))


@pytest.mark.parametrize("name", [name for name, f in FORMATS.items() if takes_fp8_activations(f)])
def test_fp8_activations(lockstep, tmp_path, name):
    log = check(lockstep, quantised.write(name, tmp_path), *FP8_ACTIVATIONS)
    assert "activations are FP8" in log


# Each has another kind of attention.
@pytest.mark.parametrize(
    "name", ["awq", "gptq-int8-bloom", "modelopt-gemma4", "experts-mxfp4", "delta-gptq"]
)
def test_an_fp8_cache(lockstep, tmp_path, name):
    log = check(lockstep, quantised.write(name, tmp_path), *FP8_CACHE)
    assert "KV cache is FP8, with a scale for each token" in log


@pytest.mark.parametrize(
    "flags",
    [UNQUANTISED, FP8_ACTIVATIONS, FP8_ACTIVATIONS + FP8_CACHE],
    ids=["weights", "activations", "cache"],
)
def test_quantising_at_load(lockstep, tmp_path, flags):
    folder = checkpoints.write(quantised.MODEL, tmp_path)
    log = check(lockstep, folder, "--quantization", "fp8", "--ngram", *flags)
    assert ("activations are FP8" in log) == (flags != UNQUANTISED)
    assert ("KV cache is FP8" in log) == (FP8_CACHE[0] in flags)


def test_an_fp8_cache_with_the_checkpoints_scales(lockstep, by_head):  # noqa: F811
    assert "KV cache is FP8, with the checkpoint's scales" in check(lockstep, by_head, *FP8_CACHE)


@pytest.mark.parametrize("name", ["mistral3", "ministral3-wrapped"])
def test_wrapped_mistral_3(lockstep, checkpoint, name):
    check(lockstep, checkpoint(name), "--ngram")
