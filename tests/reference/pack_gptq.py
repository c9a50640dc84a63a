"""Has AutoRound pack a checkpoint in GPTQ's layouts, and decode it again.

    python tests/reference/pack_gptq.py SOURCE FOLDER

It is a program because importing AutoRound patches transformers.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

GROUP = 128
CASES: dict[str, dict[str, Any]] = {
    "symmetric": {"bits": 4, "sym": True},
    "asymmetric": {"bits": 4, "sym": False},
    "8 bits": {"bits": 8, "sym": False},
    "second format": {"bits": 4, "sym": False, "checkpoint_format": "gptq_v2"},
}


def pack(source: Path, case: str) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    settings = CASES[case]
    packer = qlinear_torch if "checkpoint_format" in settings else qlinear_torch_zp
    bits = settings["bits"]
    stored = load_file(source / "model.safetensors")
    decoded = dict(stored)
    for name in [name for name in stored if "_proj" in name]:
        weight = stored.pop(name).float()
        rows, columns = weight.shape
        linear = torch.nn.Linear(columns, rows, bias=False)
        linear.weight.data = weight
        scales = weight.unflatten(1, (-1, GROUP)).abs().amax(2) / 2 ** (bits - 1)
        shifts = (torch.arange(scales.numel()).view_as(scales) % 7 - 3) * (not settings["sym"])
        packed = packer.QuantLinear(bits, GROUP, columns, rows, bias=False)
        packed.device = "cpu"
        packed.pack(linear, scales, 2 ** (bits - 1) + shifts, device="cpu")
        stored |= packed.state_dict(prefix=name.removesuffix("weight"))
        decoded[name] = packed(torch.eye(columns, dtype=torch.float16)).T.contiguous()
    return stored, decoded


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    config = json.loads((source / "config.json").read_text())
    for case, settings in CASES.items():
        quantization = {"quant_method": "gptq", "group_size": GROUP, **settings}
        configs = config | {"quantization_config": quantization}, config
        for name, own, tensors in zip(("model", "twin"), configs, pack(source, case), strict=True):
            (folder / case / name).mkdir(parents=True)
            (folder / case / name / "config.json").write_text(json.dumps(own))
            save_file(tensors, folder / case / name / "model.safetensors")


if __name__ == "__main__":
    main()
