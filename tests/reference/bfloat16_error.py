"""The error of Lockstep's bfloat16 log-probabilities, beside that of transformers' own bfloat16.

Lockstep scores each prompt and samples a continuation. transformers then scores the same tokens in
float32, which is the reference, and in bfloat16. The ratio of the two RMS errors must be at most
MOST_RATIO, for the prompts' tokens and for the generated ones. For Phi-3-small, phi3_small.py
stands in for transformers.

With experts, a few flipped routes would drown all other error, on either side and by chance. So
transformers takes Lockstep's routes, and the flips are counted apart and held to the same ratio.
"""

import json
import random
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import routes
import torch
import transformers
from phi3_small import Phi3Small

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import checkpoints

MOST_RATIO = 1.25
NEW_TOKENS = 64

Json = dict[str, Any]
Choices = list[torch.Tensor]  # see routes.forced


@dataclass(frozen=True)
class Lockstep:
    program: str | Path
    device: str
    flags: Sequence[str] = ()

    def run(
        self, folder: Path, prompts: list[Any], *flags: str, with_routes: bool = False
    ) -> list[Json]:
        # Sampled, since greedy decoding would favour the tokens that our own error lifts.
        fields = {"max_tokens": NEW_TOKENS, "temperature": 1, "ignore_eos": True}
        fields |= {"prompt_logprobs": 0, "return_routed_experts": with_routes}
        lines = [json.dumps({"prompt": p, "seed": i} | fields) for i, p in enumerate(prompts)]
        command = [self.program, "generate", folder, "--input", "-", "--dtype", "bfloat16"]
        command += ["--device", self.device, "--max-model-len", "1024", "--max-num-seqs", "32"]
        if self.device == "cuda":
            torch.cuda.empty_cache()
            command += ["--gpu-memory-utilization", "0.5"]
        if not isinstance(prompts[0], str):
            command.append("--skip-tokenizer-init")
        done = subprocess.run(
            [*command, *flags, *self.flags],
            input="\n".join(lines).encode(),
            stdout=subprocess.PIPE,
            timeout=300,
        )
        if done.returncode != 0:
            raise RuntimeError(f"lockstep exited with {done.returncode}: {done.stdout[:500]!r}")
        return [json.loads(line) for line in done.stdout.splitlines()]

    def run_variant(self, name: str, folder: Path, count: int) -> list[Json]:
        """Writes one of checkpoints.VARIANTS in bfloat16, and runs `count` random prompts."""
        variant, chance = replace(checkpoints.VARIANTS[name], dtype="bfloat16"), random.Random(name)
        shortest = max(2, min(variant.prompt_lengths))
        longest = min(max(variant.prompt_lengths), (variant.max_model_len or 1024) - NEW_TOKENS)
        lengths = [longest] + [chance.randint(shortest, longest) for _ in range(count - 1)]
        ids = sorted(set(range(variant.vocab)) - set(variant.config.get("dummy_token_indices", [])))
        prompts = [chance.choices(ids, k=length) for length in lengths]
        checkpoints.write(variant, folder, tokenizer=False)
        flags = ["--num-gpu-blocks-override", "1024", "--max-num-batched-tokens", "1024"]
        flags += ["--log-level", "warning"]
        flags += checkpoints.context_flags(variant)
        has_experts = any(".experts." in spec[0] for spec in checkpoints.tensor_specs(variant))
        return self.run(folder, prompts, *flags, with_routes=has_experts)


@dataclass(frozen=True)
class Error:
    part: str  # "prompt" or "generated"
    tokens: int
    mean_logprob: float
    ours: float
    theirs: float
    most_ratio: float = MOST_RATIO

    @property
    def acceptable(self) -> bool:
        return self.ours <= self.most_ratio * self.theirs

    def __str__(self) -> str:
        return (
            f"{self.part:10}{self.tokens:6} tokens, mean {self.mean_logprob:6.2f}; "
            f"RMS error: lockstep {self.ours:.5f}, transformers {self.theirs:.5f}, "
            f"ratio {self.ours / self.theirs:.3f} {'ok' if self.acceptable else 'FAILED'}"
        )


@dataclass(frozen=True)
class Flips:
    """How often a token's experts in a layer are not those of float32."""

    choices: int
    ours: int
    theirs: int

    @property
    def acceptable(self) -> bool:
        return self.ours <= MOST_RATIO * self.theirs

    def __str__(self) -> str:
        return (
            f"{'routes':10}{self.choices:6} choices; flipped: lockstep {self.ours}, "
            f"transformers {self.theirs} {'ok' if self.acceptable else 'FAILED'}"
        )


def load(name: str | Path, dtype: torch.dtype) -> Any:
    library: Any = transformers
    wrapped = hasattr(library.AutoConfig.from_pretrained(name), "text_config")
    auto = library.AutoModelForImageTextToText if wrapped else library.AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=dtype).eval()
    if model.config.model_type == "gpt_oss":  # Older versions take the limit to be 7.
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model


@torch.no_grad()
def score_with(
    model: Any, device: str, results: list[Json], choices: Choices | None = None
) -> torch.Tensor:
    """The log-probability of each token but a sequence's first, one sequence after another."""
    scores, own = [], isinstance(model, Phi3Small)
    for result in results:
        ids = torch.tensor(result["prompt_token_ids"] + result["token_ids"], device=device)
        with routes.forced(result, [] if choices is None else choices):
            logits = model(ids[:-1]) if own else model(ids[None, :-1], use_cache=False).logits[0]
        scores.append(logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores).cpu()


def score(
    folder: Path, dtype: torch.dtype, device: str, results: list[Json], choices: Choices
) -> torch.Tensor:
    # Loaded anew for each dtype: casting a model would also round its RoPE frequencies.
    if json.loads((folder / "config.json").read_text())["model_type"] == "phi3small":
        return score_with(Phi3Small(folder, dtype, device), device, results)
    return score_with(load(folder, dtype).to(device), device, results, choices)


def measure(folder: Path, device: str, results: list[Json]) -> list[Error | Flips]:
    parts = [(r["prompt_logprobs"][1:], r["logprobs"]) for r in results]
    ours = torch.tensor([x for prompt, new in parts for x in prompt + new])
    is_new = torch.tensor([x for p, new in parts for x in [False] * len(p) + [True] * len(new)])
    exact_routes: Choices = []
    their_routes: Choices = []
    exact = score(folder, torch.float32, device, results, exact_routes)
    theirs = score(folder, torch.bfloat16, device, results, their_routes)
    errors: list[Error | Flips] = []
    for part, chosen in (("prompt", ~is_new), ("generated", is_new)):
        rms = [(x - exact)[chosen].square().mean().sqrt().item() for x in (ours, theirs)]
        errors.append(Error(part, int(chosen.sum()), exact[chosen].mean().item(), *rms))
    if exact_routes:
        our_routes = [routes.of_result(result) for result in results]
        flips = (routes.count_flips(x, exact_routes) for x in (our_routes, their_routes))
        errors.append(Flips(sum(x[..., 0].numel() for x in our_routes), *flips))
    return errors
