"""Seeded checkpoints in each quantised format, and their decoded twins, with NumPy alone.

    python tests/e2e/quantised.py awq /tmp/awq --twin /tmp/awq-twin

A twin has the decoded matrices in float32. tests/reference/ checks this file's
layouts against other people's libraries.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import checkpoints
import numpy as np
from checkpoints import Array, Json, Variant
from delta_checkpoints import DeltaNet
from expert_checkpoints import Experts

Tensors = dict[str, Array]
E4M3 = np.array(
    [(c % 8 + 8 * (c > 7)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)], np.float32
)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)

# Its leaves end inside groups of 128: they have one or two heads of 64, and FFN tiles of 64.
MODEL = Variant(heads=10, hidden=256, ffn=640, vocab=4504, dtype="bfloat16")


@dataclass(frozen=True)
class Scheme:
    type: str  # "int" or "float"
    bits: int
    group: int = 0  # columns that share a scale; 0 for all
    rows: int = 1  # likewise
    symmetric: bool = True
    scales: str = "bfloat16"  # or float16, float32, e8m0, or e4m3 with a global scale


@dataclass(frozen=True)
class Matrix:
    scheme: Scheme
    codes: Array  # [rows, columns] of uint8
    zeros: Array  # [blocks, groups] of uint8
    scales: Array  # [blocks, groups], as they are stored
    global_scale: Array  # of one element
    decoded: Array


def widen(values: Array) -> Array:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def nearest(sizes: Array, x: Array, sign_bit: int) -> tuple[Array, Array]:
    """The codes and values of the small floats that are nearest to x, with ties to even."""
    middles = (sizes[:-1] + sizes[1:]) / 2
    below, above = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    index = np.where(below % 2 == 0, below, above)
    return (index + sign_bit * np.signbit(x)).astype(np.uint8), np.copysign(sizes[index], x)


def to_bfloat16(x: Array) -> Array:
    bits = x.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def store_scales(ideal: Array, kind: str, divides: bool) -> tuple[Array, Array, Array]:
    """The scales as they are stored, the global one, and what the two come to."""
    one = np.ones(1, np.float32)
    if kind == "e8m0":
        exponents = np.ceil(np.log2(ideal))
        return (exponents + 127).astype(np.uint8), one, np.exp2(exponents)
    if kind == "e4m3":
        unit = one * ideal.max() / 448
        codes, values = nearest(E4M3, ideal / unit, 128)
        if divides:
            return codes.view("V1"), 1 / unit, values / (1 / unit)
        return codes.view("V1"), unit, values * unit
    stored = to_bfloat16(ideal) if kind == "bfloat16" else ideal.astype(kind)
    return stored, one, widen(stored)


def quantise(w: Array, s: Scheme, divides: bool = True) -> Matrix:
    """Rounds to nearest. `divides` says how a global scale is applied."""
    starts = [
        np.arange(0, n, size or n) for n, size in zip(w.shape, (s.rows, s.group), strict=True)
    ]
    owners = np.ix_(
        *(np.searchsorted(at, range(n), "right") - 1 for at, n in zip(starts, w.shape, strict=True))
    )
    low, high = (
        f.reduceat(f.reduceat(w, starts[0]), starts[1], axis=1) for f in (np.minimum, np.maximum)
    )
    sizes, middle = (E4M3 if s.bits == 8 else E2M1), 1 << (s.bits - 1)
    largest = sizes[-1] if s.type == "float" else middle - 1
    ideal = np.maximum(-low, high) / largest if s.symmetric else (high - low) / (2 * middle - 1)
    stored, global_scale, scales = store_scales(ideal, s.scales, divides)
    zeros = np.full(scales.shape, middle * (s.type == "int"), np.float32)
    if s.type == "float":
        codes, values = nearest(sizes, w / scales[owners], middle)
    else:
        if not s.symmetric:
            zeros = np.clip(np.round(-low / scales), 0, 2 * middle - 1)
            zeros[1::5], zeros[3::50] = zeros[1::5] - 1, 0  # A zero point of 0 is a hard case.
        codes = np.clip(np.round(w / scales[owners]) + zeros[owners], 0, 2 * middle - 1)
        values = codes - zeros[owners] + 0  # without -0
    decoded = (values * scales[owners]).astype(np.float32)
    return Matrix(s, codes.astype(np.uint8), zeros.astype(np.uint8), stored, global_scale, decoded)


def pack(codes: Array, bits: int, dtype: str = "int32") -> Array:
    """Along the last axis, from the low end."""
    count = np.dtype(dtype).itemsize * 8 // bits
    codes = np.ascontiguousarray(np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]))
    return (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).view(dtype)


def fp8_tensors(m: Matrix) -> Tensors:
    if m.scheme.group:
        return {"weight": m.codes.view("V1"), "weight_scale_inv": m.scales}
    scalars = {"weight_scale": m.scales.reshape(()), "input_scale": np.array(0.1, np.float32)}
    return {"weight": m.codes.view("V1")} | scalars


def mxfp4_tensors(m: Matrix) -> Tensors:
    return {"blocks": pack(m.codes, 4, "uint8").reshape(len(m.codes), -1, 16), "scales": m.scales}


def compressed_tensors(m: Matrix) -> Tensors:
    s = m.scheme
    out = {"weight_scale": m.scales if s.rows else m.scales.reshape(1)}
    if s.scales == "e4m3":
        out["weight_global_scale"] = m.global_scale
    if not s.symmetric:
        out["weight_zero_point"] = pack(m.zeros.T, s.bits).T
    if s.type == "int":
        shape = np.array(m.codes.shape, np.int64)
        return out | {"weight_packed": pack(m.codes, s.bits), "weight_shape": shape}
    if s.bits == 4:
        return out | {"weight_packed": pack(m.codes, 4, "uint8")}
    return out | {"weight": m.codes.view("V1")}


def signed_tensors(m: Matrix) -> Tensors:
    codes, zeros = ((x - np.uint8(128)).view(np.int8) for x in (m.codes, m.zeros))
    return {"weight": codes, "weight_scale": m.scales, "weight_zero_point": zeros}


def awq_tensors(m: Matrix) -> Tensors:
    order = np.arange(len(m.codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    codes, zeros = (pack(x[order].T, 4) for x in (m.codes, m.zeros))
    return {"qweight": codes, "qzeros": zeros, "scales": m.scales.T}


def gptq_v2_tensors(m: Matrix) -> Tensors:
    s, columns = m.scheme, m.codes.shape[1]
    return {
        "qweight": pack(m.codes, s.bits).T,
        "qzeros": pack(m.zeros.T, s.bits),
        "scales": m.scales.T,
        "g_idx": np.arange(columns, dtype=np.int32) // (s.group or columns),
    }


def gptq_tensors(m: Matrix) -> Tensors:
    out = gptq_v2_tensors(m)
    return out | {"qzeros": out["qzeros"] - (0x11111111 if m.scheme.bits == 4 else 0x01010101)}


def modelopt_fp8_tensors(m: Matrix) -> Tensors:
    """The scales of blocks have four axes, and those of rows have one."""
    scales = m.scales[:, None, :, None] if m.scheme.group else m.scales.ravel()
    return {"weight": m.codes.view("V1"), "weight_scale": scales}


def modelopt_tensors(m: Matrix) -> Tensors:
    if m.scheme.bits == 8:
        return fp8_tensors(m) if m.scheme.rows == 0 else modelopt_fp8_tensors(m)
    out = {"weight": pack(m.codes, 4, "uint8"), "weight_scale": m.scales}
    return out | {"weight_scale_2": m.global_scale.reshape(())}


@dataclass(frozen=True)
class Format:
    config: Json  # quantization_config
    store: Callable[[Matrix], Tensors]
    # The first expression that is found in a module's name gives its scheme; None leaves it dense.
    schemes: dict[str, Scheme | None]
    model: Variant = MODEL
    own_file: bool = False  # the config is in hf_quant_config.json
    spare: Tensors = field(default_factory=dict)  # which the model does not need


LAYERS = r"\.\d+\."


def compressed_group(target: str, s: Scheme) -> Json:
    weights: Json = {"type": s.type, "num_bits": s.bits, "symmetric": s.symmetric}
    if s.rows > 1:
        weights |= {"strategy": "block", "block_structure": [s.rows, s.group]}
    elif s.group:
        strategy = "tensor_group" if s.scales == "e4m3" else "group"
        weights |= {"strategy": strategy, "group_size": s.group}
    else:
        weights |= {"strategy": "channel" if s.rows else "tensor"}
    return {"targets": [f"re:.*({target})"], "weights": weights}


def compressed(layout: str, schemes: Scheme | dict[str, Scheme], model: Variant = MODEL) -> Format:
    schemes = schemes if isinstance(schemes, dict) else {LAYERS: schemes}
    groups = {f"group_{i}": compressed_group(*item) for i, item in enumerate(schemes.items())}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    store = signed_tensors if layout == "int-quantized" else compressed_tensors
    return Format(config, store, dict(schemes), model)


def awq(group: int, model: Variant = MODEL) -> Format:
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    scheme = Scheme("int", 4, group, symmetric=False, scales="float16")
    return Format(config | {"version": "GEMM"}, awq_tensors, {LAYERS: scheme}, model)


def gptq(bits: int, group: int, sym: bool, model: Variant = MODEL, **settings: object) -> Format:
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": sym}
    store = gptq_v2_tensors if settings.get("checkpoint_format") == "gptq_v2" else gptq_tensors
    scheme = Scheme("int", bits, group, symmetric=sym, scales="float16")
    return Format(config | settings, store, {LAYERS: scheme}, model)


FP8_TENSOR = Scheme("float", 8, rows=0, scales="float32")
FP8_ROW = Scheme("float", 8)
FP8_BLOCK = Scheme("float", 8, 128, 128, scales="float32")
NVFP4 = Scheme("float", 4, 16, scales="e4m3")
INT4 = Scheme("int", 4, 128)
RAGGED = replace(MODEL, heads=9, kv_heads=3, hidden=144, ffn=600, biases=True)  # partial groups
V = checkpoints.VARIANTS
MOE = replace(V["qwen3_moe"], layers=2, hidden=256, experts=Experts(5, 2, 160), dtype="bfloat16")
ROUTERS: dict[str, Scheme | None] = {"gate$": None}
DELTA = replace(
    V["qwen3_5_text"], layers=2, heads=4, ffn=256, delta=DeltaNet(2, 2, 2), dtype="bfloat16"
)
NEXT = replace(
    V["qwen3_next"], ffn=128, delta=DeltaNet(1, 2, 2), experts=Experts(5, 2, 128, shared=128)
)
CONVOLUTION: dict[str, Scheme | None] = {"conv1d": None}
NARROW: dict[str, Scheme | None] = CONVOLUTION | {"in_proj_(a|b|ba)$": None}
MXFP4 = Scheme("float", 4, 32, scales="e8m0")
ONE = np.ones((), np.float32)
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

FORMATS = {
    "fp8-tensor": Format(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        fp8_tensors,
        {LAYERS: FP8_TENSOR},
        spare={"model.layers.0.self_attn.k_scale": ONE, "model.layers.0.self_attn.v_scale": ONE},
    ),
    "fp8-block": Format(BLOCKS, fp8_tensors, {LAYERS: FP8_BLOCK}),
    "fp8-block-ragged": Format(BLOCKS, fp8_tensors, {LAYERS: FP8_BLOCK}, RAGGED),
    "fp8-block-phi3": Format(BLOCKS, fp8_tensors, {LAYERS: FP8_BLOCK}, V["phi3"]),
    "ct-fp8-tensor": compressed("float-quantized", FP8_TENSOR),
    "ct-fp8-channel": compressed("float-quantized", FP8_ROW),
    "ct-fp8-block": compressed("float-quantized", replace(FP8_BLOCK, scales="bfloat16")),
    "ct-int4": compressed("pack-quantized", INT4),
    "ct-int4-asymmetric": compressed("pack-quantized", replace(INT4, group=32, symmetric=False)),
    "ct-int4-phi3": compressed("pack-quantized", Scheme("int", 4, symmetric=False), V["phi3"]),
    "ct-int8": compressed("pack-quantized", Scheme("int", 8, 128, symmetric=False)),
    "ct-w8a8": compressed("int-quantized", Scheme("int", 8, symmetric=False)),
    "ct-nvfp4": compressed("nvfp4-pack-quantized", NVFP4),
    "ct-mxfp4": compressed("mxfp4-pack-quantized", MXFP4),
    "ct-mxfp8": compressed("mxfp8-quantized", Scheme("float", 8, 32, scales="e8m0")),
    # Q, K and V, or gate and up, differ in their groups, in their codes, or in kind.
    "ct-mixed": compressed(
        "mixed-precision",
        {
            r"0.self_attn.q|embed_tokens": INT4,
            r"0.self_attn.k|lm_head": replace(INT4, group=32, symmetric=False),
            r"0.self_attn.v|1.self_attn.q": Scheme("int", 8),
            r"0.mlp.gate|1.self_attn.k": NVFP4,
            r"0.mlp.up|1.mlp.up|down": FP8_BLOCK,
        },
    ),
    "awq": awq(128),
    "awq-phi3small": awq(64, replace(V["phi3small"], ffn=192)),
    "gptq": replace(
        gptq(4, 128, True), spare={"model.layers.0.mlp.up_proj.bias": np.zeros(640, np.float16)}
    ),
    "gptq-asymmetric": gptq(4, 128, False, RAGGED),
    "gptq-v2": gptq(4, 32, False, checkpoint_format="gptq_v2"),
    "gptq-int8-bloom": gptq(8, 0, False, V["bloom"], desc_act=True),
    "gptq-gpt2": gptq(4, 64, True, V["gpt2"]),
    "gptq-dynamic": replace(
        gptq(4, 128, True, lm_head=True, dynamic={r"-:.*o_proj": {}, r"+:.*\.1\.": {"bits": 8}}),
        schemes={
            "o_proj": None,
            r"\.1\.": Scheme("int", 8, 128, scales="float16"),
            LAYERS + "|lm_head": Scheme("int", 4, 128, scales="float16"),
        },
    ),
    "modelopt-fp8": Format(
        {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
        modelopt_tensors,
        {LAYERS: FP8_TENSOR},
        own_file=True,
        spare={"model.layers.1.self_attn.k_proj.k_scale": ONE},
    ),
    "modelopt-fp8-rows": Format(
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "exclude_modules": ["lm_head"]},
        modelopt_tensors,
        {LAYERS: replace(FP8_ROW, scales="float32")},
        own_file=True,
    ),
    "modelopt-fp8-blocks": Format(
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo", "ignore": ["lm_head"]},
        modelopt_tensors,
        {LAYERS: FP8_BLOCK},
    ),
    "modelopt-nvfp4": Format(
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": ["lm_head", "*.0.self_attn*"],
        },
        modelopt_tensors,
        {"0.self_attn": None, LAYERS: NVFP4},
    ),
    # As NVIDIA's Gemma 4: attention stays dense, and the names have the wrapper's prefix.
    "modelopt-gemma4": Format(
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": ["lm_head", "model.language_model.layers.*.self_attn*"],
        },
        modelopt_tensors,
        {"self_attn": None, LAYERS: NVFP4},
        replace(checkpoints.GEMMA4, ffn=192, wrapper="gemma4", **checkpoints.INSIDE),
    ),
    "experts-fp8-block": Format(BLOCKS, fp8_tensors, ROUTERS | {LAYERS: FP8_BLOCK}, MOE),
    "experts-fp8-stacked": Format(
        BLOCKS,
        fp8_tensors,
        ROUTERS | {LAYERS: FP8_BLOCK},
        replace(MOE, experts=Experts(5, 2, 128, "stacked")),
    ),
    # The routers are quantised too.
    "experts-gptq": gptq(4, 32, False, replace(V["qwen2_moe-shared"], ffn=96)),
    "experts-nvfp4": Format(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*mlp.gate"]},
        modelopt_tensors,
        ROUTERS | {LAYERS: NVFP4},
        MOE,
    ),
    "experts-mxfp4": Format(
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        mxfp4_tensors,
        {"_proj_bias": None, "experts": MXFP4},
        replace(V["gpt_oss"], dtype="bfloat16"),
    ),
    "delta-fp8-block": Format(BLOCKS, fp8_tensors, NARROW | ROUTERS | {LAYERS: FP8_BLOCK}, NEXT),
    "delta-awq": replace(awq(64, NEXT), schemes=NARROW | ROUTERS | awq(64).schemes),
    # Here a and b are quantised too.
    "delta-gptq": replace(
        gptq(4, 32, False, DELTA), schemes=CONVOLUTION | gptq(4, 32, False).schemes
    ),
    "delta-modelopt-mixed": Format(
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "*_attn.*": {"quant_algo": "FP8"},
                "*.mlp.*": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            },
        },
        modelopt_tensors,
        NARROW | {"_attn": FP8_TENSOR, "mlp": NVFP4},
        replace(DELTA, wrapper="qwen3_5", **checkpoints.INSIDE),
        own_file=True,
    ),
}

# Between them they have each of the kernels' formats, with narrow scales and wide ones.
ONE_OF_EACH = ["fp8-block", "ct-fp8-channel", "ct-int4", "ct-int8", "ct-nvfp4", "awq", "ct-mixed"]


def quantise_module(f: Format, scheme: Scheme, values: Array) -> tuple[Tensors, Array]:
    """The tensors of one matrix, and that matrix decoded."""
    experts = f.model.experts
    transposed = f.model.family == "gpt2" or (experts and experts.layout == "transposed")
    turn = np.transpose if transposed else np.asarray
    # Rows and columns of different sizes make a scale from the wrong place show.
    w = turn(widen(values))
    w = w * np.outer(*(1 + np.sin(np.arange(n, dtype=np.float32) / 37) / 2 for n in w.shape))
    matrix = quantise(w, scheme, divides=f.store is not modelopt_tensors)
    return f.store(matrix), turn(matrix.decoded)


def make_tensors(f: Format, seed: int = 0) -> tuple[Tensors, Tensors]:
    """Those of the checkpoint, and those of its twin."""
    twin = checkpoints.make_tensors(f.model, seed)
    stored = dict(f.spare)
    for name, values in twin.items():
        module = name.removesuffix(".weight")
        scheme = next((s for key, s in f.schemes.items() if re.search(key, module)), None)
        if values.ndim < 2 or scheme is None:
            stored[name] = values
        elif values.ndim == 2:
            parts, twin[name] = quantise_module(f, scheme, values)
            stored |= {f"{module}.{part}": x for part, x in parts.items()}
        else:  # A stack of experts is no module, so its parts' names continue its own.
            experts = [quantise_module(f, scheme, matrix) for matrix in values]
            twin[name] = np.stack([decoded for _, decoded in experts])
            for part in experts[0][0]:
                stack = np.stack([parts[part] for parts, _ in experts])
                stored[f"{name}_{part}".replace("_weight", "")] = stack
    return stored, twin


def write_folder(folder: Path, model: Variant, config: Json, tensors: Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    checkpoints.write_json(folder / "config.json", config)
    checkpoints.write_weights(folder, tensors)
    checkpoints.write_tokenizer(folder, model.vocab)
    return folder


def write(format: str | Format, folder: Path, twin: Path | None = None, seed: int = 0) -> Path:
    f = FORMATS[format] if isinstance(format, str) else format
    config = checkpoints.make_config(f.model)
    stored, decoded = make_tensors(f, seed)
    if twin:
        write_folder(twin, f.model, config, decoded)
    if not f.own_file:
        return write_folder(folder, f.model, config | {"quantization_config": f.config}, stored)
    write_folder(folder, f.model, config, stored)
    checkpoints.write_json(folder / "hf_quant_config.json", {"quantization": f.config})
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a small seeded quantised checkpoint.")
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--twin", type=Path, help="a folder for the same weights, decoded")
    args = parser.parse_args()
    write(args.format, args.folder, args.twin)


if __name__ == "__main__":
    main()
