"""Quantises a model with compressed-tensors, rounding each weight to nearest."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    generate_gparam,
    maybe_pad_tensor_for_block_quant,
)
from safetensors.torch import save_file


def calibrate(module: Any) -> None:
    """Sets the weight's scales from its extremes, and those of activations to 1."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    if args.block_structure:
        weight = maybe_pad_tensor_for_block_quant(weight, tuple(args.block_structure))
    blocks, groups = torch.atleast_2d(module.weight_scale).shape
    cells = weight.unflatten(1, (groups, -1)).unflatten(0, (blocks, -1))
    low, high = cells.amin((1, 3)), cells.amax((1, 3))
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.data = generate_gparam(low.min(), high.max())
    found = calculate_qparams(low, high, args, global_scale)
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(module, name):
            getattr(module, name).data.copy_(values.reshape(getattr(module, name).shape))
    for name in "input_scale", "input_global_scale":
        if hasattr(module, name):
            getattr(module, name).data.fill_(1)


def save(tensors: dict[str, torch.Tensor], source: Path, folder: Path) -> Path:
    """With the config and the tokenizer of `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    copies = {name: t.detach().clone().contiguous() for name, t in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    return folder


def write(source: Path, preset: str, folder: Path, twin: Path | None, **changes: Any) -> Path:
    """`changes` are to the preset's settings for weights. The twin is in bfloat16."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    names = list(model.state_dict())
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(str(save(model.state_dict(), source, folder)))
    if twin:
        compressor.decompress_model(model)
        save({name: model.state_dict()[name] for name in names}, source, twin)
    return folder
