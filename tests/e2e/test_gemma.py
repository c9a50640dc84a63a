"""What Gemma needs besides accuracy, which test_accuracy.py checks."""

import json
import re
from dataclasses import replace

import checkpoints
import numpy as np
import pytest
from gemma_checkpoints import GLOBAL, LOCAL

# Two global layers share a place in a page, on one rank and on two.
SMALL = checkpoints.changed(
    replace(checkpoints.VARIANTS["gemma4-moe"], layers=4, heads=8, kv_heads=8, ffn=100, vocab=600),
    layer_types=[LOCAL, GLOBAL] * 2,
)
REQUEST = {"prompt": checkpoints.prompt_ids(600, 70), "max_tokens": 24, "ignore_eos": True}
REQUEST |= {"seed": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(SMALL, tmp_path_factory.mktemp("gemma"))


@pytest.mark.slow
def test_verify_passes(lockstep, model):
    done = lockstep.run("verify", model, "--quick", "--draft-model", model, "--tp", "1,2")
    assert re.search(r"^2 ranks +same", done.stdout, re.MULTILINE)


def test_a_sequence_needs_few_pages_for_its_local_layers(lockstep, model):
    """Kept whole, its 63 pages would be needed three times: for the global pair and each local
    layer."""
    request = REQUEST | {"prompt": checkpoints.prompt_ids(600, 980)}
    flags = ["--max-num-batched-tokens", 32, "--max-num-seqs", 1, "--max-model-len", 1008]
    (tight,) = lockstep.generate(model, [request], *flags, "--num-gpu-blocks-override", 27)
    assert [tight] == lockstep.generate(model, [request])


def test_experts_may_be_stored_apart(lockstep, model, tmp_path):
    """As quantisers save them."""
    tensors = checkpoints.make_tensors(SMALL)
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        at = name.removesuffix("gate_up_proj")
        stacks = [*np.split(tensors.pop(name), 2, axis=1), tensors.pop(at + "down_proj")]
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{at}{i}.{part}_proj.weight": w for i, w in enumerate(stack)}
    checkpoints.write_weights(checkpoints.write(SMALL, tmp_path), tensors)
    assert lockstep.generate(tmp_path, [REQUEST]) == lockstep.generate(model, [REQUEST])


def test_the_cap_is_in_the_fingerprint(lockstep, model):
    wider = json.dumps({"text_config": {"final_logit_softcapping": 7}})
    (usual,), (other,) = (
        lockstep.generate(model, [REQUEST], "--hf-overrides", x) for x in ("{}", wider)
    )
    assert usual["fingerprint"] != other["fingerprint"]
    assert usual["logprobs"] != other["logprobs"]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("gemma3", ["--dtype", "float16"], "overflows in float16; use --dtype bfloat16"),
        ("gemma3-saved", ["--hf-overrides", '{"rope_theta": 9}'], "give all of rope_parameters"),
    ],
)
def test_refusals(lockstep, checkpoint, name, flags, message):
    assert message in lockstep.run("generate", checkpoint(name), "Hi", *flags, status=1).stderr
