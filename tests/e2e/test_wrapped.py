"""The language model inside a multimodal checkpoint runs as it does alone."""

import json
from dataclasses import replace

import checkpoints
import numpy as np
import pytest

ALONE = checkpoints.Variant("mistral", layers=1, heads=2, ffn=100, vocab=300)
REQUEST = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "seed": 1}
OTHERS = ["vision_tower.layers.0.weight", "model.audio_tower.weight", "mtp.layers.0.fc.weight"]


@pytest.fixture(scope="module")
def expected(lockstep, tmp_path_factory):
    return lockstep.generate(checkpoints.write(ALONE, tmp_path_factory.mktemp("alone")), [REQUEST])


@pytest.mark.parametrize(
    ("prefix", "head"),
    [
        ("model.", "language_model.lm_head"),
        ("model.language_model.", "lm_head"),
        ("language_model.model.", "lm_head"),
    ],
)
def test_any_prefix_goes_with_any_head(lockstep, expected, tmp_path, prefix, head):
    """The config says that the head is tied, so one that was missed would be no error."""
    checkpoints.write(replace(ALONE, wrapper="mistral3", tied=True), tmp_path)
    tensors = {
        name.replace("model.", prefix).replace("lm_head", head): values
        for name, values in checkpoints.make_tensors(ALONE).items()
    }
    checkpoints.write_weights(tmp_path, tensors | dict.fromkeys(OTHERS, np.ones(2, np.int8)))
    assert lockstep.generate(tmp_path, [REQUEST]) == expected


def test_files_of_other_modules_are_not_needed(lockstep, expected, tmp_path):
    checkpoints.write(replace(ALONE, wrapper="mistral3", files=2), tmp_path)
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"] |= dict.fromkeys(OTHERS, "absent.safetensors")
    checkpoints.write_json(path, index)
    assert lockstep.generate(tmp_path, [REQUEST]) == expected


def test_an_image_is_refused(lockstep, checkpoint):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    request = {"messages": [{"role": "user", "content": [image]}]}
    (result,) = lockstep.generate(checkpoint("gemma3"), [request], status=1)
    assert "'image_url', and only text is supported" in result["error"]
