"""torch.ops.lockstep: values, opcheck, CUDA graphs and errors."""

import json
import math
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="the operators need PyTorch, which is not installed")

from operator_cases import CASES, ints  # noqa: E402

from lockstep.ops import attention_workspace, leaf_bounds, library, pack_weight, rope_table  # noqa: E402

pytestmark = pytest.mark.slow

HEADER = Path(__file__).resolve().parents[2] / "kernels/library/include/lockstep_kernels.h"
FIRST_CASE = {name.split(":")[0]: name for name in reversed(CASES)}
OPERATORS = sorted([*FIRST_CASE, "attention_plan"])
ops = torch.ops.lockstep


def moved(value, device):
    """A copy with the same strides."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    return copy.copy_(value)


def plan_for(args):
    rows, q_heads, head_dim = args["q"].shape
    _, _, kv_heads, page_size, _ = args["kv_cache"].shape
    of_the_run = "q", "kv_cache", "scale", "alibi_slopes", "sinks", "kv_scales"
    shared = {k: v for k, v in args.items() if k not in of_the_run}
    heads = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    return shared | heads | {"rows": rows}


def prepare(name, device):
    """(operator, arguments, expected) for a case, or for an operator's first case."""
    if name == "attention_plan":
        return ops.attention_plan.default, plan_for(prepare("attention_run", device)[1]), {}
    torch.manual_seed(0)
    args, expected = CASES[FIRST_CASE.get(name, name)]()
    args = {key: moved(value, device) for key, value in args.items()}
    if name.startswith("attention_run"):
        p = plan_for(args)
        heads = [p[key] for key in ("q_heads", "kv_heads", "head_dim", "page_size")]
        shard = [p.get(key, 0) for key in ("first_head", "group")]
        args["workspace"] = attention_workspace(5, 80, 400, *heads, device, *shard)
        ops.attention_plan(**plan_for(args))
    return getattr(ops, name.split(":")[0]).default, args, expected


def results(returned, args):
    return args | dict(enumerate(returned if isinstance(returned, tuple) else [returned]))


def assert_expected(got, expected):
    for key, want in expected.items():
        has = got[key].cpu()
        if want.is_floating_point():
            # A few roundings in 16 bits, of values near 1; or FP32 sums in another order.
            error = 2 * torch.finfo(has.dtype).eps if has.element_size() == 2 else 2e-5
            torch.testing.assert_close(has.double(), want, rtol=error, atol=error, equal_nan=True)
        else:
            torch.testing.assert_close(has, want)


def test_every_operator_has_cases():
    registered = torch._C._dispatch_get_all_op_names()
    assert sorted(n.split("::")[1] for n in registered if n.startswith("lockstep::")) == OPERATORS


@pytest.mark.parametrize("case", CASES)
def test_values(case, device):
    op, args, expected = prepare(case, device)
    assert_expected(results(op(**args), args), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, device):
    op, args, _ = prepare(name, device)
    if name == "score":
        args["tokens"].abs_()  # opcheck takes a NaN for a difference
    torch.library.opcheck(op, (), args)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FIRST_CASE)
def test_a_graph_reads_its_inputs_when_it_is_replayed(name, device):
    op, args, expected = prepare(name, device)
    tensors = {key: t for key, t in args.items() if isinstance(t, torch.Tensor)}
    saved = {key: t.clone() for key, t in tensors.items() if key != "workspace"}
    op(**args)
    for tensor in tensors.values():
        tensor.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if name == "attention_run":
            ops.attention_plan(**plan_for(args))
        returned = op(**args)
    for key, tensor in saved.items():
        args[key].copy_(tensor)
    graph.replay()
    assert_expected(results(returned, args), expected)


def test_ranks_that_add_their_subtrees_get_the_same_bits(device):
    _, args, _ = prepare("linear_tree: 9 heads", device)
    x, weight, bounds = args["x"], args["weight"], leaf_bounds(9, 64)

    def subtree(first, leaves):
        own = bounds[first : first + leaves + 1]
        columns = slice(own[0], own[-1])
        return ops.linear_tree(x[:, columns], weight[:, columns], [b - own[0] for b in own])

    whole = ops.linear_tree(x, weight, bounds)
    assert torch.equal(subtree(0, 4) + (subtree(4, 2) + (subtree(6, 1) + subtree(7, 1))), whole)
    assert not torch.equal(ops.linear(x, weight), whole)


def test_ranks_that_add_their_experts_get_the_same_bits(device):
    _, args, _ = prepare("experts: shared", device)
    bounds = leaf_bounds(3, 64)

    def subtree(first, leaves):
        own = slice(first * 12 // 8, (first + leaves) * 12 // 8)
        start, end = bounds[first], bounds[first + leaves]
        share = {
            "up": args["up"][own],
            "down": args["down"][own],
            "shared_up": args["shared_up"][2 * start : 2 * end],
            "shared_down": args["shared_down"][:, start:end],
            "shared_bounds": [b - start for b in bounds[first : first + leaves + 1]],
        }
        return ops.experts(**args | share, first_leaf=first, leaves=leaves)[0]

    whole = ops.experts(**args)[0]
    assert torch.equal(subtree(0, 4) + (subtree(4, 2) + (subtree(6, 1) + subtree(7, 1))), whole)


def test_packed_experts_on_given_routes_have_the_bits_of_the_decoded_ones(device):
    _, args, _ = prepare("experts: biases", device)
    packed = {}
    for name in ("up", "down"):
        codes = args[name].flatten(0, 1).to(torch.float8_e4m3fn)
        args[name] = codes.to(torch.bfloat16).view_as(args[name])
        packed[name], packed[f"{name}_layout"] = pack_weight(
            "e4m3", codes, torch.ones(len(codes), 1)
        )
    out, ids, weights = ops.experts(**args)
    given = {"router": None, "ids": ids, "weights": weights}
    assert torch.equal(ops.experts(**args | packed | given)[0], out)


def test_samples_follow_the_softmax_and_their_seed_choice_and_position(device):
    rows, z = 4000, torch.tensor([1.0, 0.0, -1.0, 2.0, -math.inf], device=device)
    ones = torch.ones(rows, dtype=torch.int32, device=device)
    seeds = torch.arange(rows, device=device) << 28

    def draw(positions=ones, **more):
        return ops.sample(z.expand(rows, -1), positions, seeds, **more)[0]

    assert (draw().bincount(minlength=5) / rows - z.softmax(0)).abs().max() < 0.03
    assert torch.equal(draw(), draw(choices=0 * ones))
    assert not torch.equal(draw(), draw(choices=ones))
    assert not torch.equal(draw(), draw(positions=2 * ones))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", math.nan),
        ("positions", -1),
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_p", 1.5),
        ("min_p", -0.5),
        ("repetition_penalty", 0),
        ("presence_penalty", math.inf),
        ("frequency_penalty", 2.0**127),  # which its count could overflow
        ("positions", 5),  # past the history that its penalty needs
    ],
)
def test_a_row_that_cannot_be_sampled_spares_the_others(name, value, device):
    op, args, expected = prepare("sample: raw", device)
    args[name][3] = value
    expected[0][3], expected[1][3], expected[2][3], expected[3][3] = -1, math.nan, -1, math.nan
    assert_expected(results(op(**args), args), expected)


def cut(*index):
    return lambda tensor: tensor[index]


def put(index, value):
    return lambda tensor: tensor.index_put((ints([index]),), ints(value))


def off_alignment(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


CHAIN = "chain_speculative_sampling"
ERRORS = [
    ("attention_run: FP8", "kv_scales", None, "float8_e4m3fn and kv_scales go together"),
    ("attention_run: FP8", "kv_scales", cut(slice(2)), "kv_scales must have the shape"),
    ("cache_append", "fixed_scales", torch.ones(2, 2), "fixed_scales need an FP8 cache"),
    ("linear", "x", torch.Tensor.double, "x must be torch.float32 or .* not torch.float64"),
    ("linear", "weight", torch.Tensor.half, "weight must be torch.bfloat16, not torch.float16"),
    ("linear", "weight", cut(..., slice(64)), r"weight must have the shape \[n, 80\], not \[128,"),
    ("linear", "x", off_alignment, "x must start at a multiple of 16 bytes"),
    ("linear", "activation", "relu", "one of gelu, swiglu, gegelu, gelu_mul, not 'relu'"),
    ("linear", "activation", None, "only an activation takes a bias"),
    ("linear: plain", "weight", cut(slice(24)), "n is 24, and must be a multiple of 16"),
    ("linear_tree", "bounds", [0, 64, 128, 576], "bounds must be 2, 3, 5 or 9 columns"),
    ("linear_tree", "bounds", [0, 640, 576], "a bound is 576, and must be from 640"),
    ("experts", "activation", "gelu", "one of swiglu, gegelu, gelu_mul, not 'gelu'"),
    ("experts", "top_k", 13, "top_k is 13, and must be from 1 to 12"),
    ("experts", "router", None, "pass either router, or both ids and weights"),
    ("experts", "up", cut(slice(11)), r"up must have the shape \[12, 128, 48\]"),
    ("experts", "shared_bounds", [0, 64], "shared_bounds must be 9 columns from 0 to 0"),
    ("experts: shared", "shared_up", None, "shared_up is NULL"),
    ("add_norm", "residual", lambda t: t.T.contiguous().T, "residual .* must be contiguous"),
    ("add_norm", "gain", torch.Tensor.bfloat16, "gain must be torch.float32"),
    ("norm", "eps", math.nan, "eps is nan"),
    ("rope: partial", "x", cut(..., slice(48)), "head_dim is 48, and must be 64, 80"),
    ("rope", "positions", torch.Tensor.long, "positions must be torch.int32"),
    ("rope_append", "qkv", lambda t: t[:, :3].contiguous(), "qkv has 3 heads, too few"),
    ("rope_append", "table", cut(..., slice(8)), "rotary_dim is 8, and must be a multiple of 16"),
    ("rope_append", "positions", None, "positions is NULL"),
    ("rope_append: QK norm", "k_gain", None, "q_gain and k_gain go together"),
    ("cache_append", "kv_cache", lambda t: t[:, :, :, :3].contiguous(), "page_size is 3"),
    ("cache_append", "kv_cache", cut(..., slice(2), slice(None)), "must be contiguous"),
    ("attention_plan", "workspace", cut(slice(300)), "workspace has 300 bytes, and needs"),
    ("attention_plan", "q_heads", 5, "5 query heads from head 0 on, in groups of 2, do not read"),
    ("attention_plan", "kv_indptr", cut(slice(4)), r"kv_indptr must have the shape \[5\]"),
    ("attention_plan", "block_sparse", [24, 1, 1, 1, 0], "sparse_block is 24"),
    ("attention_plan", "block_sparse", [16], r"block_sparse must be \[sparse_block, "),
    ("attention_run", "scale", -1.0, "scale is -1, and must be positive"),
    ("sample", "history", None, "penalties need history and prompt_lengths"),
    ("sample", "n_top", 1025, "n_top is 1025, and must be from 0 to 1024"),
    ("score", "tokens", cut(slice(2)), r"tokens must have the shape \[3\]"),
    (CHAIN, "draft_token_ids", torch.Tensor.long, "draft_token_ids must be torch.int32"),
    (CHAIN, "draft_probs", torch.Tensor.half, "draft_probs must be torch.float32"),
    (CHAIN, "draft_probs", cut(..., slice(9)), r"draft_probs must have the shape \[24, 3, 1027\]"),
    (CHAIN, "target_probs", cut(slice(None), slice(3)), r"the shape \[24, 4, vocab\], not"),
    (CHAIN, "uniforms", cut(..., slice(3)), r"uniforms must have the shape \[24, 4\]"),
    (f"{CHAIN}: one-hot drafts", "target_probs", cut(..., slice(0)), "vocab is 0, and must be"),
    ("slots_filtering", "cu_slots", torch.Tensor.float, "must be torch.int32 or torch.int64"),
    *(
        pytest.param(*row, marks=pytest.mark.gpu)
        for row in [("linear", "weight", torch.Tensor.cpu, "weight is on cpu, but x is on cuda")]
    ),
    *(
        pytest.param(*row, marks=pytest.mark.cpu)
        for row in [
            ("rope", "positions", put(1, 40), "a position is 40, and must be from 0 to 39"),
            ("cache_append", "slots", put(0, 12), "a slot is 12, and must be from 0 to 11"),
            ("attention_plan", "rows", 76, "qo_indptr runs from 0 to 75, and must from 0 to 76"),
            ("attention_plan", "max_q_len", 69, r"sequence 1 .* from 1 to 71 \(at most 69\)"),
            ("attention_plan", "kv_last_page_len", put(0, 9), "sequence 0 .* 9 tokens in its last"),
            ("attention_run", "kv_indices", put(0, 47), "a page in kv_indices is 47"),
            ("attention_run", "window", 5, "holds no plan for this batch"),
            ("attention_run", "kv_last_page_len", put(0, 1), "holds no plan for this batch"),
            ("sample", "history", lambda t: t - 1, "a token of history is -1"),
        ]
    ),
]


@pytest.mark.parametrize(("case", "argument", "change", "message"), ERRORS)
def test_errors_name_their_cause(case, argument, change, message, device):
    op, args, _ = prepare(case, device)
    args[argument] = change(args[argument]) if callable(change) else moved(change, device)
    with pytest.raises(ValueError, match=message):
        op(**args)


def test_each_layer_has_its_own_rope_table(tmp_path):
    config = {"model_type": "gemma4_text", "num_hidden_layers": 2, "hidden_size_per_layer_input": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for layer, (theta, pairs, head_dim) in enumerate([(1e4, 128, 256), (1e6, 64, 512)]):
        angles = torch.arange(9)[:, None] * theta ** (-2 * torch.arange(pairs) / head_dim)
        expected = torch.cat([angles.cos(), angles.sin()], 1)
        torch.testing.assert_close(rope_table(tmp_path, 9, layer), expected)
    with pytest.raises(ValueError, match="layer is 2"):
        rope_table(tmp_path, 9, 2)


def header_structs():
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    return {
        name: re.findall(r"(\w+)(?:\[\d+\])?[,;]", body)[1:]
        for body, name in re.findall(r"typedef struct \{(.*?)\} lockstep_(\w+);", text, re.DOTALL)
    }


@pytest.mark.parametrize("name", ["cache_append", "rope_append"])
def test_autograd_learns_that_the_cache_was_written(name, device):
    op, args, _ = prepare(name, device)
    saved = (torch.ones((), device=device, requires_grad=True) * args["kv_cache"]).sum()
    op(**args)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_dynamo_does_not_trace_into_a_kernel_after_a_graph_break(device):
    op, args, expected = prepare("cache_append", device)

    def layers():
        for _ in range(1):  # A break in a loop leaves the whole frame to run eagerly.
            torch._dynamo.graph_break()
            op(**args)

    torch._dynamo.utils.counters.clear()
    torch.compile(layers, backend="aot_eager")()
    assert torch._dynamo.utils.counters["frames"]["total"] == 1
    assert_expected(args, expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_structs_have_the_headers_fields_in_its_order(name, device, monkeypatch):
    op, args, _ = prepare(name, device)
    passed = []
    monkeypatch.setattr(library.Kernels, "run", lambda _, c, __, *s: passed.append((c, s)))
    op(**args)
    [(function, structs)], declared = passed, header_structs()
    wanted = {"attention_plan": ["attention_batch"]}
    wanted["attention_run"] = ["attention_batch", "attention_args"]
    names = wanted.get(function, [f"{function}_args"])
    assert [list(fields) for fields in structs] == [declared[name] for name in names]


@pytest.mark.parametrize("settings", ["all", "temperature", "none"])
def test_scoring_with_the_samplers_settings_gives_its_bits(settings, device):
    _, args, _ = prepare("sample: processed", device)
    drawn = {name: args.pop(name) for name in ("logits", "seeds", "processed")}
    kept = {"all": args, "temperature": ["temperature"], "none": []}[settings]
    shared = {name: args[name] for name in kept} | {"n_top": 100}
    tokens, *sampled = ops.sample(**drawn | {"positions": args["positions"]} | shared)
    for got, want in zip(ops.score(drawn["logits"], tokens, **shared), sampled, strict=True):
        assert torch.equal(got, want)


def test_a_token_that_the_filters_drop_scores_minus_infinity(device):
    logits = torch.arange(8.0, device=device).repeat(3, 1)
    tokens, top_k = torch.tensor([[7, 5, 9000], [2, 2, 2]], dtype=torch.int32, device=device)
    want = [-math.log(1 + 1 / math.e), -math.inf, -math.inf]
    assert ops.score(logits, tokens, top_k=top_k)[0].tolist() == pytest.approx(want)
