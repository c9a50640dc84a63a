"""Times attention and sampling alone, as bench/kernels.c does for Lockstep."""

from collections.abc import Callable, Sequence

import torch

from ..cases import Case, kernel_calls, repeats
from . import gpu
from .attention import Attention, Cache, Heads, upload
from .batches import equal_spans, pages_for
from .library import flashinfer

CACHES, LOGIT_ROWS, LOGIT_DEVIATION, VOCAB = 4, 256, 3, 128256
TOP_K, TOP_P, MORE_INPUTS = 50, 0.9, 3


def time_calls(case: Case, call: Callable[..., object], inputs: Sequence[object]) -> float:
    """The inputs are used in turn."""

    def calls() -> None:
        for i in range(kernel_calls(case)):
            call(inputs[i % len(inputs)])

    return gpu.median_seconds(calls, repeats(case)) / kernel_calls(case)


def time_attention(heads: Heads, case: Case) -> float:
    decode = case.kind == "attention"
    sequences, length = case.sizes if decode else (1, *case.sizes)
    new = 1 if decode else length
    attention = Attention.decode(heads) if decode else Attention.prefill(heads)
    (batch,) = upload([equal_spans(sequences, length, new)])
    attention.plan(batch)
    q = gpu.uniform(sequences * new, heads.q + 2 * heads.kv, heads.dim)[:, : heads.q]
    caches: list[Cache] = [heads.random_cache(sequences * pages_for(length)) for _ in range(CACHES)]
    return time_calls(case, lambda cache: attention.run(q, cache), caches)


def time_sampling(case: Case) -> float:
    """The peer gets the fastest of its ways, and under top-k the luckiest of a few inputs: its
    search for the threshold takes more rounds on some rows than on others."""
    (rows,) = case.sizes
    sampling = flashinfer.sampling

    def logits(batches: int) -> Sequence[torch.Tensor]:
        return list(LOGIT_DEVIATION * torch.randn(batches, rows, VOCAB, device=gpu.DEVICE))

    def top_p(probs: torch.Tensor) -> object:
        return sampling.top_p_sampling_from_probs(probs, TOP_P)

    ways: list[Callable[[torch.Tensor], object]]
    if case.kind == "top-p":
        ways = [lambda z: top_p(torch.softmax(z, dim=1)), lambda z: top_p(sampling.softmax(z))]
        inputs = logits(LOGIT_ROWS // rows)
        return min(time_calls(case, way, inputs) for way in ways)
    ways = [
        lambda z: sampling.top_k_top_p_sampling_from_logits(z, TOP_K, TOP_P),
        lambda z: sampling.top_k_top_p_sampling_from_probs(sampling.softmax(z), TOP_K, TOP_P),
        lambda z: top_p(sampling.softmax(sampling.top_k_mask_logits(z, TOP_K))),
    ]
    inputs = logits(1)
    times = {way: time_calls(case, way, inputs) for way in ways}
    best = min(ways, key=times.__getitem__)
    return min(times[best], *(time_calls(case, best, logits(1)) for _ in range(MORE_INPUTS)))
