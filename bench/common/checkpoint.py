"""Writes a checkpoint of seeded random weights for a config. None is zero, since a GPU draws less
power on zeros and so runs faster. They are bfloat16, or in a format of formats.py."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import Failed, Json, formats
from .formats import Tensor

Shapes = dict[str, tuple[int, ...]]
# These are written in seconds, by repeating one block of values. Transformers builds the others.
LLAMA_LAYOUT = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss")
SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("num_experts", "num_local_experts", "moe_intermediate_size", "decoder_sparse_step"),
)
SHARDS = 16  # written at once
TRANSFORMERS_TIMEOUT = 1800


def linear(name: str, rows: int, columns: int, bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (rows, columns)}
    return weight | {f"{name}.bias": (rows,)} if bias else weight


def attention_shapes(config: Json) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_heads = config.get("num_key_value_heads") or heads
    bias = config.get("attention_bias", False)
    qkv_bias = bias or config["model_type"] == "qwen2"
    tensors = linear("self_attn.o_proj", hidden, heads * head_dim, bias)
    for name, count in ("q", heads), ("k", kv_heads), ("v", kv_heads):
        tensors |= linear(f"self_attn.{name}_proj", count * head_dim, hidden, qkv_bias)
    if config["model_type"].startswith("qwen3"):
        tensors |= {f"self_attn.{name}_norm.weight": (head_dim,) for name in "qk"}
    if config["model_type"] == "gpt_oss":
        tensors["self_attn.sinks"] = (heads,)
    return tensors


def count_experts(config: Json) -> int:
    return int(config.get("num_experts") or config.get("num_local_experts") or 0)


def gpt_oss_shapes(config: Json) -> Shapes:
    hidden, width, count = config["hidden_size"], config["intermediate_size"], count_experts(config)
    tensors = linear("mlp.router", count, hidden, bias=True)
    for name, rows, columns in ("gate_up", 2 * width, hidden), ("down", hidden, width):
        stack = f"mlp.experts.{name}_proj"
        tensors[f"{stack}_bias"] = (count, rows)
        if "quantization_config" in config:
            tensors[f"{stack}_blocks"] = (count, rows, columns // 32, 16)
            tensors[f"{stack}_scales"] = (count, rows, columns // 32)
        else:
            tensors[stack] = (count, columns, rows)
    return tensors


def ffn_shapes(config: Json, layer: int) -> Shapes:
    if config["model_type"] == "gpt_oss":
        return gpt_oss_shapes(config)
    hidden, bias = config["hidden_size"], config.get("mlp_bias", False)
    experts = count_experts(config)
    dense = layer in (config.get("mlp_only_layers") or ())
    tensors: Shapes = {}
    if not experts or dense or (layer + 1) % config.get("decoder_sparse_step", 1):
        names, width = ["mlp"], config["intermediate_size"]
    else:
        names, width = [f"mlp.experts.{i}" for i in range(experts)], config["moe_intermediate_size"]
        tensors |= linear("mlp.gate", experts, hidden)
    for name in names:
        tensors |= linear(f"{name}.gate_proj", width, hidden, bias)
        tensors |= linear(f"{name}.up_proj", width, hidden, bias)
        tensors |= linear(f"{name}.down_proj", hidden, width, bias)
    return tensors


def shapes(config: Json) -> Shapes:
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    tensors = linear("model.embed_tokens", vocab, hidden) | {"model.norm.weight": (hidden,)}
    for i in range(config["num_hidden_layers"]):
        layer = attention_shapes(config) | ffn_shapes(config, i)
        layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        tensors |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    if not config.get("tie_word_embeddings"):
        tensors |= linear("lm_head", vocab, hidden)
    return tensors


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    header: Json = {}
    size = 0
    for name, tensor in tensors.items():
        offsets = [size, size := size + tensor.count_bytes()]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            file.writelines(tensor.content(seed=name))


def write_llama_layout(config: Json, folder: Path) -> None:
    for key, value in config.items():
        if key in SIZES and not (value is None or (type(value) is int and value > 0)):
            raise Failed(f"the config's {key} must be a whole number above 0, not {value!r}")
    try:
        dense = shapes({k: v for k, v in config.items() if v is not None})
    except KeyError as error:
        raise Failed(f"the config lacks {error}") from error
    tensors = list(formats.store(config, dense, loud=count_experts(config) > 0).items())
    count = min(SHARDS, len(tensors))
    shards = {
        f"model-{i + 1:05}-of-{count:05}.safetensors": dict(
            tensors[i * len(tensors) // count : (i + 1) * len(tensors) // count]
        )
        for i in range(count)
    }
    index = {
        "metadata": {"total_size": sum(tensor.count_bytes() for _, tensor in tensors)},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda file: write_shard(folder / file, shards[file]), shards))


def write(config: Json, folder: Path) -> int:
    """Into an empty folder. Returns the bytes of the weights."""
    if "quantization_config" in config and not (
        config.get("model_type") in LLAMA_LAYOUT and formats.can_store(config)
    ):
        raise Failed("weights are not made up in this format: give a checkpoint, or pass --dummy")
    config = {key: value for key, value in config.items() if key != "dtype"}
    config["torch_dtype"] = "bfloat16"
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    if config.get("model_type") in LLAMA_LAYOUT:
        write_llama_layout(config, folder)
    else:  # In a process of its own, which gives the GPU's memory back when it ends.
        command = [sys.executable, str(Path(__file__).with_name("build_model.py")), str(folder)]
        if subprocess.call(command, timeout=TRANSFORMERS_TIMEOUT):
            raise Failed(f"transformers did not build a '{config.get('model_type')}' model")
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
