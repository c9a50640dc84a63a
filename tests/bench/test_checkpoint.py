"""The checkpoints that the benchmarks make up."""

import json
import math
import subprocess

import numpy as np
import pytest
from common import BUILD, MODELS, Failed, checkpoint
from safetensors import deserialize

# As in each model's published safetensors.
PARAMETERS = {
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.2-1b": 1_235_814_400,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-4b": 4_022_468_096,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "gpt-oss-20b": 20_914_757_184,  # once it is decoded
}
SMALL = {"num_hidden_layers": 1, "hidden_size": 56, "intermediate_size": 64, "vocab_size": 20_000}


def config_of(name):
    return json.loads((MODELS / name / "config.json").read_text())


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_a_model_has_its_published_number_of_parameters(name, count):
    config = {key: value for key, value in config_of(name).items() if key != "quantization_config"}
    assert sum(map(math.prod, checkpoint.shapes(config).values())) == count


def test_weights_are_seeded_and_never_zero_and_their_rows_differ(tmp_path):
    def written(name):
        (tmp_path / name).mkdir()
        checkpoint.write(config, tmp_path / name)
        files = (tmp_path / name).glob("*.safetensors")
        return {key: tensor for file in files for key, tensor in deserialize(file.read_bytes())}

    config = config_of("qwen2.5-7b") | SMALL
    tensors = written("first")
    assert tensors == written("again")
    assert {key: tuple(t["shape"]) for key, t in tensors.items()} == checkpoint.shapes(config)
    for key, tensor in tensors.items():
        values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        low, high = (0.5, 2) if "norm" in key else (2**-9, 2**-5)
        assert low <= abs(values).min() <= abs(values).max() < high, key
        if len(tensor["shape"]) == 2:
            assert len(np.unique(values.reshape(tensor["shape"]), axis=0)) == tensor["shape"][0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {}}, "pass --dummy"),
        ({"model_type": "llama"}, "'hidden_size'"),
        ({"model_type": "llama", "vocab_size": "9"}, "vocab_size must be a whole number"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, config, message):
    with pytest.raises(Failed, match=message):
        checkpoint.write(config, tmp_path)


@pytest.mark.parametrize(("name", "said"), [("fp8", "7 of FP8"), ("w4a16", "7 of 4-bit integers")])
def test_quantised_weights_load_and_give_ordinary_logits(tmp_path, name, said):
    small = SMALL | {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 130_000}
    checkpoint.write(config_of(f"llama-3.1-8b-{name}") | small, tmp_path)
    command = [BUILD / "bin/lockstep", "generate", tmp_path, "--input=-", "--skip-tokenizer-init"]
    command += ["--device=cpu", "--max-model-len=64", "--max-num-seqs=1"]
    request = json.dumps({"prompt": [5, 6, 7], "max_tokens": 1, "temperature": 0, "logprobs": 0})
    done = subprocess.run(command, input=request, capture_output=True, text=True, check=True)
    assert said in done.stderr
    assert -math.log(130_000) < json.loads(done.stdout)["logprobs"][0] < -5
