"""Has transformers save seeded weights beside the config.json in a folder, for any architecture."""

import sys

import torch
import transformers


def build(folder: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = kind(config)
        for tensor in model.parameters():
            tensor.masked_fill_(tensor == 0, 2**-9)  # such as biases
    model.save_pretrained(folder)


if __name__ == "__main__":
    build(sys.argv[1])
