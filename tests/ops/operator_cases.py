"""For each operator, named arguments and what plain PyTorch makes of them in float64.

A case returns (arguments, expected). `expected` has the outputs in order, and then the arguments
that the operator writes, under their names. Everything is on the CPU.
"""

import math
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch.nn import functional

from lockstep.ops import interleave_gate, leaf_bounds

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def normal(*shape, dtype=BF16, scale=1.0):
    return (scale * torch.randn(*shape)).to(dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def linear(activation=None, rows=5, dtype=BF16):
    x, weight = normal(rows, 80, dtype=dtype), normal(64, 80, dtype=dtype, scale=0.15)
    if activation is None:
        return {"x": x, "weight": weight}, {0: x.double() @ weight.double().T}

    def sums(w, b):
        return (x.double() @ w.double().T).to(dtype).double() + b

    bias = normal(64, dtype=F32)
    args, u = {"x": x, "weight": weight, "activation": activation, "bias": bias}, sums(weight, bias)
    if activation == "gelu":
        return args, {0: functional.gelu(u, approximate="tanh")}
    up_weight, up_bias = normal(64, 80, dtype=dtype, scale=0.15), normal(64, dtype=F32)
    up = sums(up_weight, up_bias)
    args |= {"weight": interleave_gate(weight, up_weight), "bias": interleave_gate(bias, up_bias)}
    return args | {"limit": 0.75}, {0: gated(activation, u, up)}


def strided_linear():
    args, expected = linear()
    return {name: t.T.contiguous().T for name, t in args.items()}, expected


def logits():
    x, weight = normal(3, 48), normal(2101, 48)
    return {"x": x, "weight": weight}, {0: x.double() @ weight.double().T}


def capped_logits():
    args, expected = logits()
    return args | {"cap": 5.0}, {0: 5 * (expected[0] / 5).tanh()}


def linear_tree(bounds):
    x, weight = normal(5, bounds[-1]), normal(48, bounds[-1], scale=bounds[-1] ** -0.5)
    return {"x": x, "weight": weight, "bounds": bounds}, {0: x.double() @ weight.double().T}


def gated(activation, gate, up):
    if activation == "swiglu":
        return functional.silu(gate) * up
    if activation == "gelu_mul":
        return functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=0.75)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.75, 0.75) + 1)


def experts(activation="swiglu", biases=False, shared=False, own_input=False):
    x, router = normal(7, 48), normal(12, 48, scale=0.15)
    gate, up = normal(2, 12, 64, 48, scale=0.1)
    down = normal(12, 48, 64, scale=0.1)
    gate_bias, up_bias = normal(2, 12, 64, dtype=F32, scale=biases / 2)
    down_bias, router_bias = normal(12, 48, dtype=F32, scale=biases), biases * torch.randn(12)
    stack = torch.vmap(interleave_gate)
    args = {"x": x, "up": stack(gate, up), "down": down, "n_experts": 12, "top_k": 3}
    args |= {"router": router, "activation": activation, "limit": 0.75}
    if biases:
        args |= {"up_bias": stack(gate_bias, up_bias), "down_bias": down_bias}
        args |= {"router_bias": router_bias}
    if own_input:
        args |= {"router_x": normal(7, 48), "expert_scale": torch.rand(12), "renormalise": False}

    def product(inputs, weight):
        return inputs.double() @ weight.double().mT

    weights, ids = (product(args.get("router_x", x), router) + router_bias).softmax(1).topk(3)
    weights = weights * args["expert_scale"][ids] if own_input else weights / weights.sum(1, True)
    a = gated(activation, product(x, gate) + gate_bias[:, None], product(x, up) + up_bias[:, None])
    y = (product(a, down) + down_bias[:, None])[ids, torch.arange(7)[:, None]]
    out = (weights[..., None] * y).sum(1)
    if shared:
        (gate, up), down = normal(2, 192, 48, scale=0.1), normal(48, 192, scale=0.1)
        args |= {"shared_up": interleave_gate(gate, up), "shared_down": down}
        args |= {"shared_gate": normal(48, dtype=F32, scale=0.2)}
        y = product(gated(activation, product(x, gate), product(x, up)), down)
        out += product(x, args["shared_gate"][None]).sigmoid() * y
    return args, {0: out, 1: ids.int(), 2: weights}


def normalised(h, gain, eps, shift=None):
    if shift is None:
        return functional.rms_norm(h, h.shape[-1:], gain.double(), eps)
    return functional.layer_norm(h, h.shape[-1:], gain.double(), shift.double(), eps)


def norm(adds, layer_norm):
    x, gain, eps = normal(5, 144) + 0.5, normal(144, dtype=F32), 0.25
    shift = normal(144, dtype=F32) if layer_norm else None
    args = {"x": x, "gain": gain, "eps": eps, "shift": shift, "layer_norm": layer_norm}
    if not adds:
        return args, {0: normalised(x.double(), gain, eps, shift)}
    args |= {"residual": normal(5, 144, dtype=F32), "bias": normal(144, dtype=F32)}
    h = args["residual"].double() + x.double() + args["bias"]
    return args, {0: normalised(h, gain, eps, shift), "residual": h}


def normed_branch():
    args, _ = norm(adds=True, layer_norm=False)
    args |= {"branch_gain": normal(144, dtype=F32), "layer_scalar": torch.tensor([0.75])}
    branch = normalised(args["x"].double() + args["bias"], args["branch_gain"], args["eps"])
    h = (args["residual"] + branch) * 0.75
    return args, {0: normalised(h, args["gain"], args["eps"]), "residual": h}


def angle_table(rotary_dim):
    angles = torch.randn(40, rotary_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def rotated(x, positions, table):
    cos, sin = table.double()[positions, None].chunk(2, -1)
    a, b = x[..., : table.shape[1]].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., table.shape[1] :]], -1)


def appended(cache, k, v, slots):
    cache, page_size = cache.double(), cache.shape[3]
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            cache[slot // page_size, :, :, slot % page_size] = torch.stack([k[row], v[row]])
    return cache


def rope(rotary_dim):
    x, positions, table = normal(4, 3, 80), ints([0, 39, 7, 7]), angle_table(rotary_dim)
    args = {"x": x, "positions": positions, "table": table}
    return args, {0: rotated(x.double(), positions, table)}


def cache_append():
    k, v, cache, slots = (
        normal(3, 2, 64),
        normal(3, 2, 64),
        normal(3, 2, 2, 4, 64),
        ints([11, -1, 0]),
    )
    args = {"k": k, "v": v, "kv_cache": cache, "slots": slots}
    return args, {"kv_cache": appended(cache, k.double(), v.double(), slots)}


def to_fp8(x, fixed=None):
    """Codes, and a scale for each head."""
    scales = x.abs().amax(-1).float() / 448
    scales = (scales if fixed is None else torch.where(fixed > 0, fixed, scales)).to(x.dtype)
    return (x.float() / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def fp8_append(fixed=None):
    args, expected = cache_append()
    by_head = None if fixed is None else fixed.T[..., None]
    codes, scales = to_fp8(args["kv_cache"], by_head)
    args |= {"kv_cache": codes, "kv_scales": scales.movedim(1, 3).contiguous()}
    codes, scales = to_fp8(expected["kv_cache"].to(BF16), by_head)
    expected = {"kv_cache": codes.double(), "kv_scales": scales.movedim(1, 3).double()}
    return args | {"fixed_scales": fixed}, expected


def rope_append(qk_norm):
    qkv, cache, bias = normal(3, 8, 64), normal(3, 2, 2, 4, 64), normal(8 * 64, dtype=F32)
    slots, positions, table = ints([5, -1, 11]), ints([3, 0, 39]), angle_table(64)
    args = {"qkv": qkv, "kv_cache": cache, "slots": slots, "positions": positions}
    args |= {"table": table, "bias": bias}
    q, k, v = (qkv.double() + bias.view(8, 64)).split([4, 2, 2], 1)
    if qk_norm:
        args |= {"q_gain": normal(64, dtype=F32), "k_gain": normal(64, dtype=F32), "eps": 0.5}
        q, k = normalised(q, args["q_gain"], 0.5), normalised(k, args["k_gain"], 0.5)
    after = qkv.double()
    after[slots >= 0, :4] = rotated(q, positions, table)[slots >= 0]
    return args, {"qkv": after, "kv_cache": appended(cache, rotated(k, positions, table), v, slots)}


def proportional_rope_append():
    """The pairs past the table's turn by an angle of 0."""
    args, _ = rope_append(qk_norm=True)
    args |= {"table": angle_table(16), "proportional": True, "v_norm": True}
    args |= {"q_scales": torch.rand(40), "slots": ints([5, 2, 11])}
    cos, sin = args["table"].chunk(2, 1)
    whole = torch.cat([functional.pad(cos, (0, 24), value=1), functional.pad(sin, (0, 24))], 1)
    q, k, v = (args["qkv"].double() + args["bias"].view(8, 64)).split([4, 2, 2], 1)
    q = rotated(normalised(q, args["q_gain"], 0.5), args["positions"], whole)
    k = rotated(normalised(k, args["k_gain"], 0.5), args["positions"], whole)
    after = args["qkv"].double()
    after[:, :4] = q * args["q_scales"][args["positions"], None, None]
    cache = appended(args["kv_cache"], k, normalised(v, torch.ones(64), 0.5), args["slots"])
    return args, {"qkv": after, "kv_cache": cache}


def attend(q, k, v, options):
    """One sequence: q [rows, heads, d], k and v [kv_heads, length, d]."""
    (rows, heads, d), length = q.shape, k.shape[1]
    first_head, group = options.get("first_head", 0), options.get("group", heads // len(k))
    h = torch.arange(heads)[:, None, None]
    p, j = torch.arange(length - rows, length)[:, None], torch.arange(length)
    sees = (j <= p) & (j > p - options.get("window", length))
    if "block_sparse" in options:
        block, local, stride, per_offset, step = options["block_sparse"]
        offset = (first_head + h) // per_offset * step
        sees = sees & (
            (p // block - j // block < local) | ((j // block + offset + 1) % stride == 0)
        )
    kv_head = (first_head % group + h.flatten()) // group
    scores = q.transpose(0, 1) @ k[kv_head].mT * options.get("scale", d**-0.5)
    if "alibi_slopes" in options:
        scores += options["alibi_slopes"][h] * (j - p)
    sinks = options.get("sinks", torch.full([heads], -math.inf))[h].expand(-1, rows, 1)
    weights = torch.cat([scores.masked_fill(~sees, -math.inf), sinks], -1).softmax(-1)
    return (weights[..., :-1] @ v[kv_head]).transpose(0, 1)


def attention(q_lens=(1, 70, 1, 3), page_size=8, heads=6, **options):
    """The third sequence has no pages. The test makes the workspace and the plan."""
    kv_lens = [150, 70, 0, 136]
    counts = [-(-length // page_size) for length in kv_lens]
    qo_indptr, kv_indptr = [0, *accumulate(q_lens)], [0, *accumulate(counts)]
    indices = torch.randperm(sum(counts) + 2).int()
    cache, qkv = normal(len(indices), 2, 2, page_size, 64), normal(sum(q_lens), heads + 4, 64)
    stored = {"kv_cache": cache}
    if options.get("fp8_cache"):
        codes, scales = to_fp8(cache)
        stored = {"kv_cache": codes, "kv_scales": scales.movedim(1, 3).contiguous()}
        cache = codes.to(BF16) * scales[..., None]
    q, out = qkv[:, :heads], torch.zeros(sum(q_lens), heads, 64).double()
    for (a, b), (c, d), n in zip(pairwise(qo_indptr), pairwise(kv_indptr), kv_lens, strict=True):
        k, v = cache[indices[c:d]].double().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :n]
        if n:
            out[a:b] = attend(q[a:b].double(), k, v, options)
    args = {"qo_indptr": ints(qo_indptr), "kv_indptr": ints(kv_indptr), "kv_indices": indices}
    args["kv_last_page_len"] = ints([(length - 1) % page_size + 1 for length in kv_lens])
    return args | {"q": q} | stored | options, {0: out}


def sample(processed):
    """Every row leaves one token to draw, or is greedy, and in its own way."""
    z, history = normal(6, 2500, dtype=F32, scale=2), torch.zeros(6, 4, dtype=torch.int32)
    z[:, :3] = torch.tensor([12.0, 11.5, 11.0])
    history[3:, :3] = ints([0, 1, 1])
    args = {
        "logits": z,
        "positions": ints([3] * 6),
        "seeds": ints(range(6), torch.int64),
        "temperature": torch.tensor([5.0, 5, 5, 0, 0, 0]),
        "top_k": ints([1, 0, 0, 0, 0, 0]),
        "top_p": torch.tensor([1.0, 0, 1, 1, 1, 1]),
        "min_p": torch.tensor([0.0, 0, 1, 0, 0, 0]),
        "repetition_penalty": torch.tensor([1.0, 1, 1, 2, 1, 1]),
        "frequency_penalty": torch.tensor([0.0, 0, 0, 0, -0.375, 0]),
        "presence_penalty": torch.tensor([0.0, 0, 0, 0, 0, -0.375]),
        "history": history,
        "prompt_lengths": ints([1] * 6),
        "n_top": 0 if processed else 3,
        "processed": processed,
    }
    tokens, y = ints([0, 0, 0, 2, 1, 0]), z.double()
    if processed:
        y[:3, 1:] = -math.inf
        y[3, :2] /= 2
        y[4:, 1] += torch.tensor([0.75, 0.375])
    top = y.log_softmax(1).topk(args["n_top"])
    chosen = y.log_softmax(1)[range(6), tokens]
    return args, {0: tokens, 1: chosen, 2: top.indices.int(), 3: top.values}


def score():
    z, tokens = normal(3, 2048, dtype=F32, scale=3), ints([2047, -100, 5])
    logprobs = z.double().log_softmax(1)
    logprobs[1] = math.nan
    top = logprobs.topk(2)
    top.indices[1] = -1
    expected = {0: logprobs[range(3), tokens], 1: top.indices.int(), 2: top.values}
    return {"logits": z, "tokens": tokens, "n_top": 2}, expected


def chain(rows=24, k=3, vocab=1027, one_hot=False):
    """Probabilities are multiples of 2^-24, so that their sums in float64 are exact."""
    z = normal(rows, k + 1, vocab, dtype=F32, scale=6)
    near = z[:, :k] + normal(rows, k, vocab, dtype=F32)
    p, d = ((logits.softmax(2) * 2**24).round() / 2**24 for logits in (z, near))
    x, u = (d / torch.empty_like(d).exponential_()).argmax(2), torch.rand(rows, k + 1)
    args = {"draft_probs": None if one_hot else d, "draft_token_ids": x.int()}
    if one_hot:
        d = torch.zeros_like(d).scatter(2, x[..., None], 1)
    passes = u[:, :k] * d.gather(2, x[..., None])[..., 0] < p.gather(2, x[..., None])[..., 0]
    n = passes.cumprod(1).sum(1)
    sums = (p - functional.pad(d, (0, 0, 0, 1)))[range(rows), n].clamp(min=0).double().cumsum(1)
    tokens = functional.pad(x, (0, 1)).masked_fill(torch.arange(k + 1) > n[:, None], -1)
    tokens[range(rows), n] = (sums <= u[:, k:] * sums[:, -1:]).sum(1)
    return args | {"target_probs": p, "uniforms": u}, {0: tokens.int(), 1: n.int()}


def strided_chain():
    args, expected = chain(vocab=2048)
    return {name: t.mT.contiguous().mT for name, t in args.items()}, expected


# The metadata cases are worked by hand from TGI's rules. 9 marks what must stay.
def block_tables_to_padded(dtype):
    table = torch.full((3, 3), 9, dtype=dtype)
    args = {"cu_seqlen": ints([0, 2, 2, 5], dtype), "block_tables": table}
    args["ragged"] = ints([1, 2, 3, 4, 5])
    return args, {"block_tables": ints([[1, 2, 9], [9, 9, 9], [3, 4, 5]], dtype)}


def block_tables_to_ragged(dtype):
    args = {"block_tables": ints([[1, 2, 9], [9, 9, 9], [3, 4, 5]], dtype), "size": 6}
    args |= {"input_lengths": ints([2, 0, 1]), "cache_lengths": ints([0, 0, 2], dtype)}
    return args, {0: ints([1, 2, 3, 4, 5, 0])}


def copy_next_input_ids_inplace(dtype):
    args = {"all_input_ids": torch.full((3, 5), 9, dtype=dtype), "cache_lengths": ints([2, 0, 0])}
    args |= {"input_lengths": ints([1, 2, 2]), "prompt_lengths": ints([2, 4, 3])}
    args |= {"next_input_ids": ints([1, 2, 3, 4, 5], dtype), "cu_accepted_ids": ints([0, 2, 3, 5])}
    return args, {"all_input_ids": ints([[9, 9, 9, 1, 2], [9] * 5, [9, 9, 9, 5, 9]], dtype)}


def prepare_position_slot_ids(dtype):
    args = {"cache_lengths": ints([4, 0]), "cu_seqlen": ints([0, 1, 4])}
    args |= {"cu_slots": ints([0, 20, 30], dtype), "position_ids": ints([9] * 5)}
    args["slot_indices"] = ints([9] * 5, dtype)
    slots = ints([4, 20, 21, 22, 9], dtype)
    return args, {"position_ids": ints([4, 0, 1, 2, 9]), "slot_indices": slots}


def slots_filtering(dtype):
    args = {"slots": ints(range(10, 18), dtype), "filtered_slots": ints([9] * 6, dtype)}
    args |= {"cu_slots": ints([0, 2, 5], dtype), "slots_start": ints([6, 1], dtype)}
    return args, {"filtered_slots": ints([16, 17, 11, 12, 13, 9], dtype)}


METADATA = [
    block_tables_to_padded,
    block_tables_to_ragged,
    copy_next_input_ids_inplace,
    prepare_position_slot_ids,
    slots_filtering,
]

# "operator: case". An operator's first case also serves opcheck and the graphs.
CASES = {
    "linear: swiglu": partial(linear, "swiglu"),
    "linear: plain": linear,
    "linear: gelu": partial(linear, "gelu"),
    "linear: gegelu": partial(linear, "gegelu"),
    "linear: float16": partial(linear, dtype=F16),
    "linear: no rows": partial(linear, rows=0),
    "linear: many rows": partial(linear, "swiglu", rows=300),
    "linear: transposed": strided_linear,
    "logits: ragged vocabulary": logits,
    "logits: capped": capped_logits,
    "linear_tree: 9 heads": partial(linear_tree, leaf_bounds(9, 64)),
    "linear_tree: empty leaves": partial(linear_tree, leaf_bounds(3, 64)),
    "linear_tree: two leaves": partial(linear_tree, [0, 16, 80]),
    "add_norm: rms": partial(norm, adds=True, layer_norm=False),
    "add_norm: layer": partial(norm, adds=True, layer_norm=True),
    "add_norm: a normed branch": normed_branch,
    "norm: rms": partial(norm, adds=False, layer_norm=False),
    "norm: layer": partial(norm, adds=False, layer_norm=True),
    "experts: plain": experts,
    "experts: biases": partial(experts, "gegelu", biases=True),
    "experts: shared": partial(experts, shared=True),
    "experts: the router's own input": partial(experts, "gelu_mul", own_input=True),
    "rope: whole": partial(rope, 80),
    "rope: partial": partial(rope, 32),
    "cache_append: with padding": cache_append,
    "cache_append: FP8": fp8_append,
    "cache_append: fixed scales": partial(fp8_append, torch.tensor([[0.003, 0], [1.0, 0.02]])),
    "rope_append: bias": partial(rope_append, qk_norm=False),
    "rope_append: QK norm": partial(rope_append, qk_norm=True),
    "rope_append: proportional": proportional_rope_append,
    "attention_run: mixed": attention,
    "attention_run: decode": partial(attention, (1, 1, 1, 1), max_q_len=1),
    "attention_run: pages of one": partial(attention, page_size=1, scale=0.2),
    "attention_run: window": partial(attention, window=37),
    "attention_run: sparse": partial(attention, block_sparse=[16, 2, 3, 1, 1]),
    "attention_run: shard": partial(
        attention, heads=3, first_head=6, group=4, block_sparse=[16, 1, 4, 2, 1]
    ),
    "attention_run: ALiBi": partial(attention, alibi_slopes=0.5 ** torch.arange(1.0, 7)),
    "attention_run: sinks": partial(attention, window=20, sinks=torch.arange(6.0)),
    "attention_run: FP8": partial(attention, fp8_cache=True),
    "sample: raw": partial(sample, processed=False),
    "sample: processed": partial(sample, processed=True),
    "score: with an ignored row": score,
    "chain_speculative_sampling: a draft model": chain,
    "chain_speculative_sampling: one-hot drafts": partial(chain, one_hot=True),
    "chain_speculative_sampling: no drafts": partial(chain, k=0),
    "chain_speculative_sampling: no rows": partial(chain, rows=0),
    "chain_speculative_sampling: transposed": strided_chain,
    **{
        f"{case.__name__}: {name}": partial(case, getattr(torch, name))
        for case in METADATA
        for name in ("int64", "int32")
    },
}
