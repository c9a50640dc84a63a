"""Has NVIDIA's ModelOpt export a checkpoint in each of its layouts, and decode it again.

    python tests/reference/export_modelopt.py SOURCE FOLDER

It is a program because importing ModelOpt patches transformers.
"""

import copy
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

# Each quant_algo, and the recipes that make it. A later one takes the FFN alone.
CASES = {
    "FP8": ["FP8_DEFAULT_CFG"],
    "FP8_PER_CHANNEL_PER_TOKEN": ["FP8_PER_CHANNEL_PER_TOKEN_CFG"],
    "FP8_PB_WO": ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"],
    "NVFP4": ["NVFP4_DEFAULT_CFG"],
    "W4A16_NVFP4": ["W4A16_NVFP4_CFG"],
    "MIXED_PRECISION": ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"],
}


def export(source: Path, recipes: list[str], folder: Path) -> None:
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    config, *for_ffn = (copy.deepcopy(getattr(quantization, name)) for name in recipes)
    for rule in (rule for other in for_ffn for rule in other["quant_cfg"]):
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(rule | {"quantizer_name": "*mlp" + rule["quantizer_name"]})
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    quantization.quantize(model, config, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)


def decode(stored: dict[str, torch.Tensor], name: str, shape: torch.Size) -> Any:
    """In float32, as ModelOpt would otherwise round the scales before it multiplies."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = stored[name], stored[f"{name}_scale"]
    if codes.dtype == torch.uint8:
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )
    matrix = FP8QTensor(shape, torch.float32, codes)
    if scale.ndim < 2:
        return matrix.dequantize(scale=scale.reshape(-1, 1))
    return matrix.dequantize(scale=scale.reshape(len(scale), -1), block_sizes={-1: 128, -2: 128})


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    vars(torch.jit).setdefault("script", lambda function: function)  # which ModelOpt still uses
    for case, recipes in CASES.items():
        export(source, recipes, folder / case / "model")
        stored = load_file(folder / case / "model" / "model.safetensors")
        decoded = {
            name: decode(stored, name, dense.shape) if f"{name}_scale" in stored else dense
            for name, dense in load_file(source / "model.safetensors").items()
        }
        save_file(decoded, shutil.copytree(source, folder / case / "twin") / "model.safetensors")


if __name__ == "__main__":
    main()
