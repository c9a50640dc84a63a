"""Seeded models whose embedding has more rows than their tokenizer has tokens, as Qwen's has."""

import json
from pathlib import Path

import checkpoints

# (tokens, rows). The second's padding crosses into a shard that holds nothing else.
SIZES = [(603, 640), (2030, 2112)]
PROMPT = checkpoints.prompt_ids(600, 9)
TOP = 5
EXPECTED = Path(__file__).resolve().parents[1] / "data" / "expected" / "padded.jsonl"


def write(folder, tokens, rows, seed=0):
    """The padding is made loud, so that it would be sampled most of the time."""
    ends = {"bos_token_id": tokens - 2, "eos_token_id": tokens - 1}
    variant = checkpoints.Variant(hidden=64, heads=4, ffn=256, vocab=rows, config=ends)
    checkpoints.write(variant, folder, tokenizer=False)
    tensors = checkpoints.make_tensors(variant, seed)
    tensors["lm_head.weight"][tokens:] *= 2
    checkpoints.write_weights(folder, tensors)
    checkpoints.write_tokenizer(folder, tokens)
    return folder


def expected(rows):
    """transformers' greedy answer to PROMPT. The scores start at the prompt's second token."""
    lines = map(json.loads, EXPECTED.read_text().splitlines())
    return next(line for line in lines if line["rows"] == rows)
