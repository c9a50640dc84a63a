"""A sliding window through the whole program: freeing pages changes no bit."""

import checkpoints
import pytest

LENGTH = 700


@pytest.mark.parametrize(
    ("name", "pages"),
    # The prompt alone has 44 pages of 16 tokens.
    [("mistral", 18), ("qwen3-alternating", 28), ("qwen2-late-windows", 18)],
)
def test_a_cache_shorter_than_the_prompt_gives_the_same_bits(lockstep, checkpoint, name, pages):
    model, variant = checkpoint(name), checkpoints.VARIANTS[name]
    window = variant.config["sliding_window"]
    prompt = checkpoints.prompt_ids(variant.vocab, LENGTH)
    common = {"max_tokens": 20, "ignore_eos": True, "seed": 1, "logprobs": 2}
    requests = [
        {"prompt": prompt, "prompt_logprobs": 0, **common},
        {"prompt": [*prompt, 5, 6, 7], "n": 3, **common},
        {"prompt": prompt[: 2 * window], **common},
    ]
    limit = ["--max-model-len", LENGTH + 30]
    ample = lockstep.generate(model, requests, *limit, "--no-enable-prefix-caching")
    flags = ["--num-gpu-blocks-override", pages, "--max-num-batched-tokens", 64]
    small = lockstep.generate(model, requests, *limit, *flags, "--tp", 2)
    assert [len(result["token_ids"]) for result in small] == [20] * 5
    assert small == ample
