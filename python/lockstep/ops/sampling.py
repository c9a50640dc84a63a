"""Sampling, scoring and rejection sampling."""

import torch
from torch import Tensor

from lockstep.ops.define import BadArgument, check, operator, read, round_up
from lockstep.ops.library import Struct, Tracer

VOCAB_BLOCK = 2048
MAX_TOP_LOGPROBS = 1024

PER_ROW = {
    "scored": torch.int32,
    "positions": torch.int32,
    "seeds": torch.int64,
    "choices": torch.int32,
    "temperature": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
    "min_p": torch.float32,
    "repetition_penalty": torch.float32,
    "frequency_penalty": torch.float32,
    "presence_penalty": torch.float32,
}


def _in_whole_blocks(logits: Tensor) -> Tensor:
    """The kernel reads whole blocks of each row. What `logits` returns needs no copy."""
    (rows, vocab), stride = logits.shape, logits.stride(0)
    spaced = stride >= vocab and stride % VOCAB_BLOCK == 0 and logits.stride(1) == 1
    if spaced and logits.storage_offset() % 4 == 0:
        end = (logits.storage_offset() + rows * stride) * logits.element_size()
        if end <= logits.untyped_storage().nbytes():
            return logits
    padded = logits.new_empty(rows, round_up(vocab, VOCAB_BLOCK))
    padded[:, :vocab] = logits
    return padded


def _pick(
    kernels: Tracer, logits: Tensor, n_top: int, given: Struct
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check("logits", logits, torch.float32, "rows", "vocab")
    if not 0 <= n_top <= MAX_TOP_LOGPROBS:
        raise BadArgument(f"n_top is {n_top}, and must be from 0 to {MAX_TOP_LOGPROBS}")
    rows, vocab = logits.shape
    logits = _in_whole_blocks(logits)
    history = read("history", given.get("history"), torch.int32, rows, "length")
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows)
    top_tokens, top_logprobs = tokens.new_empty(rows, n_top), logprobs.new_empty(rows, n_top)
    args = {
        "rows": rows,
        "vocab": vocab,
        "logits": logits,
        "logits_stride": logits.stride(0),
        **{name: read(name, given.get(name), dtype, rows) for name, dtype in PER_ROW.items()},
        "history": history,
        "history_stride": 0 if history is None else history.shape[1],
        "prompt_lengths": read("prompt_lengths", given.get("prompt_lengths"), torch.int32, rows),
        "processed": given.get("processed", False),
        "n_top": n_top,
        "tokens": tokens,
        "logprobs": logprobs,
        "top_tokens": top_tokens,
        "top_logprobs": top_logprobs,
    }
    size = kernels.workspace_bytes("sample", logits.device, args)
    args |= {"workspace": logits.new_empty(size, dtype=torch.uint8), "workspace_bytes": size}
    kernels.run("sample", logits.device, args)
    return tokens, logprobs, top_tokens, top_logprobs


@operator()
def sample(
    kernels: Tracer,
    logits: Tensor,
    positions: Tensor,
    seeds: Tensor,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    frequency_penalty: Tensor | None = None,
    presence_penalty: Tensor | None = None,
    history: Tensor | None = None,
    prompt_lengths: Tensor | None = None,
    choices: Tensor | None = None,
    n_top: int = 0,
    processed: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _pick(kernels, logits, n_top, locals())


@operator()
def score(
    kernels: Tracer,
    logits: Tensor,
    tokens: Tensor,
    n_top: int = 0,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    frequency_penalty: Tensor | None = None,
    presence_penalty: Tensor | None = None,
    history: Tensor | None = None,
    positions: Tensor | None = None,
    prompt_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    given = dict(locals())
    check("tokens", tokens, torch.int32, *logits.shape[:1])
    processed = history is not None or any(given.get(name) is not None for name in PER_ROW)
    return _pick(kernels, logits, n_top, given | {"scored": tokens, "processed": processed})[1:]


@operator()
def chain_speculative_sampling(
    kernels: Tracer,
    draft_probs: Tensor | None,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    uniforms: Tensor,
) -> tuple[Tensor, Tensor]:
    drafts = read("draft_token_ids", draft_token_ids, torch.int32, "rows", "k")
    rows, k = drafts.shape
    target_probs = read("target_probs", target_probs, torch.float32, rows, k + 1, "vocab")
    vocab = target_probs.shape[2]
    tokens, accepted = drafts.new_empty(rows, k + 1), drafts.new_empty(rows)
    args = {
        "rows": rows,
        "k": k,
        "vocab": vocab,
        "draft_probs": read("draft_probs", draft_probs, torch.float32, rows, k, vocab),
        "draft_token_ids": drafts,
        "target_probs": target_probs,
        "uniforms": read("uniforms", uniforms, torch.float32, rows, k + 1),
        "tokens": tokens,
        "accepted": accepted,
    }
    kernels.run("chain_speculative_sampling", drafts.device, args)
    return tokens, accepted
