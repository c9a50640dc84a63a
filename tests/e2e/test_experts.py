"""What mixtures of experts need besides accuracy and `verify`: see test_accuracy.py,
test_families.py and test_quantised.py for those."""

import base64
import io
import json
import re
from dataclasses import replace

import checkpoints
import numpy as np
import pytest
import quantised
from expert_checkpoints import Experts

SMALL = replace(checkpoints.VARIANTS["qwen3_moe"], layers=1, heads=1, kv_heads=1, vocab=300)
FEW_PAGES = "--num-gpu-blocks-override", 64, "--max-num-seqs", 4, "--max-model-len", 256
AT = "model.layers.0.mlp.experts."


def answer(lockstep, folder, *flags):
    request = {"prompt": checkpoints.prompt_ids(300, 40), "max_tokens": 3, "prompt_logprobs": 0}
    return lockstep.generate(folder, [request | {"seed": 1}], *FEW_PAGES, *flags)[0]


def write(folder, model, tensors):
    return quantised.write_folder(folder, model, checkpoints.make_config(model), tensors)


def stacked(tensors, count, turn=np.asarray):
    def matrices(*names):
        rows = ([tensors[f"{AT}{e}.{name}_proj.weight"] for name in names] for e in range(count))
        return np.stack([turn(np.concatenate(parts)) for parts in rows])

    others = {name: values for name, values in tensors.items() if not name.startswith(AT)}
    return others | {
        AT + "gate_up_proj": matrices("gate", "up"),
        AT + "down_proj": matrices("down"),
    }


@pytest.mark.parametrize("width", [64, 128], ids=["gate_up is square", "down is square"])
def test_every_layout_gives_the_same_bits_and_fingerprint(lockstep, tmp_path, width):
    model = replace(SMALL, experts=Experts(5, 2, width))
    tensors = checkpoints.make_tensors(model)
    layouts = [tensors, stacked(tensors, 5), stacked(tensors, 5, np.transpose)]
    first, *others = (
        answer(lockstep, write(tmp_path / str(i), model, layout))
        for i, layout in enumerate(layouts)
    )
    assert others == [first, first]


def renamed(tensors, *changes):
    for old, new in changes:
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    return tensors


def test_mixtral_loads_under_the_names_that_transformers_has_in_memory(lockstep, tmp_path):
    model = replace(SMALL, family="mixtral", config={}, experts=Experts(5, 2, 64, "mixtral"))
    published = checkpoints.make_tensors(model)
    half = renamed(published, ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
    whole = renamed(half, ("block_sparse_moe", "mlp"))
    first, *others = (
        answer(lockstep, write(tmp_path / str(i), model, layout))
        for i, layout in enumerate([published, half, whole, stacked(whole, 5)])
    )
    assert others == [first] * 3


@pytest.mark.parametrize("width", [64, 96, 128])
def test_stacked_scales_serve_separate_experts_unless_blocks_straddle(lockstep, tmp_path, width):
    model = replace(SMALL, experts=Experts(3, 2, width, "stacked"))
    f = replace(quantised.FORMATS["experts-fp8-stacked"], model=model)
    wanted = answer(lockstep, quantised.write(f, tmp_path))
    tensors, _ = quantised.make_tensors(f)
    gates, ups = np.split(tensors.pop(AT + "gate_up_proj"), 2, axis=1)
    for name, stack in ("gate", gates), ("up", ups), ("down", tensors.pop(AT + "down_proj")):
        tensors |= {f"{AT}{i}.{name}_proj.weight": matrix for i, matrix in enumerate(stack)}
    checkpoints.write_weights(tmp_path, tensors)
    if width == 96:  # The first block has 32 rows of up.
        assert "not whole blocks" in lockstep.run("generate", tmp_path, "Hi", status=1).stderr
    else:
        assert answer(lockstep, tmp_path) == wanted


def test_one_weight_of_the_last_expert_is_in_the_fingerprint(lockstep, tmp_path):
    tensors = checkpoints.make_tensors(SMALL)
    before = answer(lockstep, write(tmp_path, SMALL, tensors))
    tensors[AT + "11.down_proj.weight"][-1, -1] += 1
    assert answer(lockstep, write(tmp_path, SMALL, tensors))["fingerprint"] != before["fingerprint"]


def test_quantising_at_load_rounds_the_experts_and_leaves_the_router(lockstep, tmp_path):
    model = replace(checkpoints.VARIANTS["gpt_oss"], layers=1, vocab=300)
    tensors = checkpoints.make_tensors(model)

    def rounded(matrix):
        return quantised.quantise(matrix, quantised.FP8_ROW).decoded

    decoded = {name: rounded(w) for name, w in tensors.items() if name.endswith("_proj.weight")}
    for name in AT + "gate_up_proj", AT + "down_proj":
        decoded[name] = np.stack([rounded(matrix.T).T for matrix in tensors[name]])
    folder, twin = write(tmp_path / "a", model, tensors), tmp_path / "b"
    found = answer(lockstep, folder, "--dtype", "bfloat16", "-q", "fp8", "--tp", 2)
    wanted = answer(lockstep, write(twin, model, tensors | decoded), "--dtype", "bfloat16")
    assert found.pop("fingerprint") != wanted.pop("fingerprint")
    assert found == wanted


@pytest.mark.parametrize("name", ["experts-mxfp4", "experts-gptq"])
def test_dummy_weights_ignore_the_rank_count(lockstep, tmp_path, name):
    f = quantised.FORMATS[name]
    config = checkpoints.make_config(f.model) | {"quantization_config": f.config}
    checkpoints.write_json(tmp_path / "config.json", config)
    flags = "--load-format", "dummy", "--skip-tokenizer-init", "--tp"
    assert answer(lockstep, tmp_path, *flags, 1) == answer(lockstep, tmp_path, *flags, 3)


def routes_of(result):
    return np.load(io.BytesIO(base64.b64decode(result["routed_experts"])))


def test_routes_are_the_same_by_any_path(lockstep, checkpoint):
    """The prompts begin alike, for the prefix cache, and repeat themselves, for n-gram drafts."""
    common = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "logit_bias": {7: 9}}
    requests = [
        {"prompt": [7, 7, 8] * n, "return_routed_experts": True} | common for n in range(20, 26)
    ]
    model = checkpoint("qwen3_moe")
    plain = "--max-num-seqs", 1, "--no-enable-prefix-caching", "--num-gpu-blocks-override", 64
    alone = [routes_of(result) for result in lockstep.generate(model, requests, *plain)]
    assert [r.shape for r in alone] == [(3 * n + 23, 3, 3) for n in range(20, 26)]
    assert not alone[0][:, 1].any() and len(np.unique(alone[0][:, 2])) > 3  # Layer 1 is dense.

    requests[1] |= {"n": 2}
    requests[4] |= {"routed_experts_prompt_start": 50}
    wanted = [alone[0], alone[1], *alone[1:4], alone[4][50:], alone[5]]
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    flags = ["--tp", 2, "--ngram", "--fixed-speculation", "--max-num-batched-tokens", 40]
    flags += ["--num-gpu-blocks-override", 64, "--max-num-seqs", 3]  # The last ones find pages.
    done = lockstep.run("generate", model, "--input", "-", *flags, input=lines)
    found = [routes_of(json.loads(line)) for line in done.stdout.splitlines()]
    assert [r.tolist() for r in found] == [r.tolist() for r in wanted]
    for path in "cache hits", "accepted":
        assert re.search(rf"\b[1-9]\d* {path}", done.stderr), done.stderr


def test_dummy_weights_spread_the_routes_evenly(lockstep, tmp_path):
    model = replace(SMALL, layers=16, vocab=4500, experts=Experts(16, 2, 64))
    checkpoints.write_json(tmp_path / "config.json", checkpoints.make_config(model))
    prompt = checkpoints.prompt_ids(model.vocab, 250)
    request = {"prompt": prompt, "max_tokens": 1, "return_routed_experts": True}
    flags = "--load-format", "dummy", "--skip-tokenizer-init", *FEW_PAGES
    last_layer = routes_of(lockstep.generate(tmp_path, [request], *flags)[0])[:, -1]
    loads = np.bincount(last_layer.ravel(), minlength=16)
    assert loads.mean() / 2 < loads.min() <= loads.max() < 2 * loads.mean()


def without(name):
    return lambda tensors: {key: values for key, values in tensors.items() if key != AT + name}


def with_tensor(name, like, dtype=np.float32):
    return lambda tensors: tensors | {AT + name: tensors[AT + like].astype(dtype)}


UP = "7.up_proj.weight"
BAD_TENSORS = {
    "an expert is missing": (without(UP), f"lacks tensor {AT}{UP}"),
    "an expert too many": (with_tensor("12.up_proj.weight", UP), "12.up_proj.weight has no place"),
    "an expert of another type": (with_tensor(UP, UP, np.float16), f"{UP} is not stored as"),
    "a short stack": (lambda tensors: stacked(tensors, 11), "does not stack the 12 experts"),
    "two layouts at once": (lambda tensors: tensors | stacked(tensors, 12), "has no place"),
    "stacks of two types": (
        lambda tensors: with_tensor("down_proj", "down_proj", np.float16)(stacked(tensors, 12)),
        "both gate_up_proj and down_proj stacked, in one type",
    ),
    "stacked scales that cut gate from up": (
        lambda tensors: tensors | {AT + "gate_up_proj_scale_inv": np.ones((12, 3, 1), np.float32)},
        "gate_up_proj_scale_inv cannot be divided between gate and up",
    ),
    "a stack of other matrices": (
        lambda tensors: stacked(tensors, 12, lambda matrix: matrix[:, 1:]),
        "gate_up_proj[0].weight has shape [80, 127], but config.json calls for [80, 128]",
    ),
}


@pytest.mark.parametrize(("change", "message"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_tensors_that_do_not_fit_are_refused_by_name(lockstep, tmp_path, change, message):
    folder = write(tmp_path, SMALL, change(checkpoints.make_tensors(SMALL)))
    assert message in lockstep.run("generate", folder, "Hi", status=1).stderr


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3_moe", {"num_experts": None}, "num_local_experts is missing"),
        ("qwen3_moe", {"num_experts": 513}, "num_experts is 513, but must be from 1 to 512"),
        ("qwen3_moe", {"num_experts_per_tok": 13}, "is 13, but must be from 1 to 12"),
        ("qwen3_moe", {"mlp_only_layers": [0.5]}, r"mlp_only_layers\[0\] is not a layer's"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("qwen2_moe-shared", {"use_sliding_window": True}, "use_sliding_window = true is not"),
        ("gpt_oss", {"swiglu_alpha": 1}, "swiglu_alpha is 1, but"),
        ("gpt_oss", {"rope_scaling": None}, "rope_scaling is missing"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(lockstep, tmp_path, name, settings, message):
    config = checkpoints.make_config(checkpoints.VARIANTS[name]) | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert re.search(message, lockstep.run("generate", tmp_path, "Hi", status=1).stderr)


def test_a_window_as_long_as_the_context_is_none(lockstep, checkpoint):
    longest, none = {"sliding_window": 2**31 - 1}, {"layer_types": ["full_attention"] * 2}
    first, second = (
        answer(lockstep, checkpoint("gpt_oss"), "--hf-overrides", json.dumps(settings))
        for settings in (longest, none)
    )
    assert first == second


@pytest.mark.slow
def test_bench_counts_only_the_experts_that_a_step_touches(lockstep, tmp_path):
    model = replace(SMALL, experts=Experts(16, 4, 64))
    checkpoints.write_json(tmp_path / "config.json", checkpoints.make_config(model))
    flags = ["--rows", "decode:1x40,decode:2x20", "--breakdown", "--output", "-", *FEW_PAGES]
    flags += ["--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "bfloat16"]
    one, two = json.loads(lockstep.run("bench", tmp_path, *flags).stdout)["rows"]
    expert = 3 * 64 * model.hidden  # Of a second token's four, three are new on average.
    assert two["bytes"] - one["bytes"] == pytest.approx(3 * 2 * expert)
    flops = next(op["flops"] for op in two["operations"] if op["name"] == "experts")
    assert flops == 2 * 2 * (4 * expert + 16 * model.hidden)


def test_one_share_of_several_ranks_is_that_of_the_busiest(lockstep, tmp_path):
    model = replace(SMALL, layers=6, experts=Experts(32, 4, 16))
    checkpoints.write_json(tmp_path / "config.json", checkpoints.make_config(model))
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--share-of-ranks", 4, *FEW_PAGES]
    log = lockstep.run("bench", tmp_path, *flags, "--rows", "decode:3x20", "--log-level", "debug")
    looks = re.findall(r": 3 rows touched (\d+) experts of this rank, and (\d+) of", log.stderr)
    (average, busiest), after = looks
    assert int(average) < int(busiest) and after == (busiest, busiest)

    (tmp_path / "work.tsv").write_text("prompt_tokens\toutput_tokens\n5\t5\n")
    refusal = lockstep.run("bench", tmp_path, *flags, "--workload", tmp_path / "work.tsv", status=1)
    assert "times only --rows" in refusal.stderr
