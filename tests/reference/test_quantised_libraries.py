"""Checkpoints that other people's libraries wrote or decoded give the bits of their twins."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("compressed_tensors", reason="needs tests/requirements-torch.txt")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import checkpoints  # noqa: E402
import compress  # noqa: E402
import export_modelopt  # noqa: E402
import pack_gptq  # noqa: E402
import quantised  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from bfloat16_error import Lockstep  # noqa: E402
from compressed_tensors.compressors import BaseCompressor  # noqa: E402
from compressed_tensors.entrypoints.convert import converters  # noqa: E402
from compressed_tensors.utils.consolidate import consolidate_module_names  # noqa: E402
from expert_checkpoints import Experts  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers.quantizers.quantizer_finegrained_fp8 import (  # noqa: E402
    FineGrainedFP8HfQuantizer,
)

pytestmark = pytest.mark.slow

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build"))
MODEL = dataclasses.replace(quantised.MODEL, layers=1, heads=4, vocab=304)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write(MODEL, tmp_path_factory.mktemp("source"))


@pytest.fixture
def run(request):
    def result(folder, *flags):
        flags += "--activation-dtype", "model", "--num-gpu-blocks-override", "256"
        lockstep = Lockstep(BUILD / "bin" / "lockstep", request.config.getoption("--device"), flags)
        return lockstep.run(folder, [list(range(40))])[0]

    return result


@pytest.fixture
def same_bits(run):
    def check(folder, twin, dtype="bfloat16"):
        found, wanted = (run(f, "--dtype", dtype) for f in (folder, twin))
        assert found.pop("fingerprint") != wanted.pop("fingerprint")
        assert found == wanted

    return check


PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"]
PRESETS += ["NVFP4", "MXFP4A16", "MXFP8A16"]


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors_writes_and_decodes(source, same_bits, tmp_path, preset):
    same_bits(compress.write(source, preset, tmp_path / "model", tmp_path), tmp_path)


def write_own(name, folder):
    f = dataclasses.replace(quantised.FORMATS[name], model=MODEL, spare={})
    if name == "modelopt-nvfp4":
        f = dataclasses.replace(f, config=f.config | {"ignore": ["lm_head", "*embed*"]})
        f = dataclasses.replace(f, schemes={quantised.LAYERS: quantised.NVFP4})
    return quantised.write(f, folder), f.config


@pytest.mark.parametrize("name", ["awq", "modelopt-fp8", "modelopt-nvfp4"])
def test_compressed_tensors_converts_and_decodes(source, same_bits, tmp_path, name):
    folder, config = write_own(name, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for key in tensors:
        if key.endswith("weight_scale_2"):  # The converter inverts it, which must be exact.
            tensors[key] = tensors[key].log2().ceil().exp2()
    tensors = {key: values.clone() for key, values in tensors.items()}
    compress.save_file(tensors, folder / "model.safetensors")
    if name == "awq":
        converter = converters.AutoAWQConverter.from_autoawq_config(config | {"version": "gemm"})
    else:
        converter = converters.ModelOptConverter(config | {"ignore": ["lm_head", "*embed*"]})
    tensors = converter.process(tensors)
    (scheme,) = converter.update_config(None).config_groups.values()
    for module in [key.removesuffix("weight_scale") for key in tensors if "weight_scale" in key]:
        keys = [key for key in tensors if key.startswith(module)]
        own = {key.removeprefix(module): tensors.pop(key) for key in keys}
        decoded = BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)
        tensors[module + "weight"] = decoded["weight"]
    dtype = "float16" if name == "awq" else "bfloat16"
    same_bits(folder, compress.save(tensors, source, tmp_path), dtype)


def test_transformers_decodes_fp8_in_blocks(source, same_bits, tmp_path):
    folder, _ = write_own("fp8-block", tmp_path / "model")
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=settings
    )
    same_bits(folder, compress.save(model.state_dict(), source, tmp_path))


def test_transformers_decodes_mxfp4(same_bits, tmp_path):
    folder = quantised.write("experts-mxfp4", tmp_path / "model")
    settings = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=settings
    )
    source = checkpoints.write(quantised.FORMATS["experts-mxfp4"].model, tmp_path / "source")
    same_bits(folder, compress.save(model.state_dict(), source, tmp_path))


EXPERTS = dataclasses.replace(quantised.MOE, layers=1, vocab=304, experts=Experts(3, 2, 128))
GEMMA = dataclasses.replace(checkpoints.GEMMA4, vocab=304, experts=Experts(3, 2, 64, "stacked"))


@pytest.mark.parametrize(
    ("variant", "blocks"), [(EXPERTS, (128, 128)), (EXPERTS, None), (GEMMA, None)]
)
def test_transformers_saves_fp8_in_either_format(run, monkeypatch, tmp_path, variant, blocks):
    """By default it parts Qwen's experts but not their scales, and renames Gemma's scales."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    source = checkpoints.write(variant, tmp_path / "source")
    kept = ["lm_head", "router.proj"]
    settings = transformers.FineGrainedFP8Config("dynamic", blocks, modules_to_not_convert=kept)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, device_map="cpu", quantization_config=settings
    )
    folders = tmp_path / "original", tmp_path / "in-memory"
    model.save_pretrained(folders[0])
    model.save_pretrained(folders[1], save_original_format=False)
    assert len({tuple(load_file(folder / "model.safetensors")) for folder in folders}) == 2
    assert run(folders[0]) == run(folders[1])


@pytest.mark.parametrize(
    ("name", "fused"), [("ct-nvfp4", True), ("ct-fp8-block", True), ("ct-int4-asymmetric", False)]
)
def test_compressed_tensors_stacks_experts(run, tmp_path, name, fused):
    f = quantised.FORMATS[name]
    f = dataclasses.replace(f, model=quantised.MOE, schemes=quantised.ROUTERS | f.schemes)
    folder = quantised.write(f, tmp_path / "separate")
    packer = converters.MoEExpertPacker.from_pretrained(folder, fuse_gate_up=fused)
    stacks = packer.process(load_file(folder / "model.safetensors"))
    assert run(compress.save(stacks, folder, tmp_path)) == run(folder)


@pytest.mark.parametrize("left_out", [0, 1], ids=["by numbers", "by whole names"])
def test_compressed_tensors_names_many_experts_in_one_expression(run, tmp_path, left_out):
    model = dataclasses.replace(EXPERTS, hidden=16, experts=Experts(512, 2, 16))
    names = [f"model.layers.{i // 512}.mlp.experts.{i % 512}.up_proj" for i in range(1024)]
    (expression,) = consolidate_module_names(names[: len(names) - left_out])

    def result(target):
        group = {"targets": [target], "weights": {"strategy": "channel"}}
        settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
        config = checkpoints.make_config(model) | {"quantization_config": settings}
        checkpoints.write_json(tmp_path / "config.json", config)
        return run(tmp_path, "--load-format", "dummy")

    assert result(expression) == result("up_proj") != result("gate_proj")


def test_auto_round_packs_and_decodes_gptq(source, same_bits, tmp_path):
    subprocess.run([sys.executable, pack_gptq.__file__, source, tmp_path], check=True)
    for case in pack_gptq.CASES:
        same_bits(tmp_path / case / "model", tmp_path / case / "twin", "float16")


@pytest.mark.skipif(not importlib.util.find_spec("modelopt"), reason="needs nvidia-modelopt")
def test_modelopt_exports_and_decodes_each_of_its_layouts(source, same_bits, tmp_path):
    subprocess.run([sys.executable, export_modelopt.__file__, source, tmp_path], check=True)
    for case in export_modelopt.CASES:
        folder = tmp_path / case / "model"
        assert f'"{case}"' in (folder / "hf_quant_config.json").read_text().upper()
        same_bits(folder, tmp_path / case / "twin")
