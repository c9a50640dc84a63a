"""GRPO with Lockstep for the rollouts: SmolLM2 learns to name a capital, and then to stop.

    lockstep serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-weight-updates
    python examples/grpo.py

Each step samples a group of answers to each of some questions, makes those that beat their group
more likely, and hands the server the new weights. Both programs must see the same --folder.
It needs PyTorch, transformers and the package in python/.
"""

import argparse
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from lockstep.weights import Json, WeightSender

CAPITALS = {
    "Austria": "Vienna",
    "China": "Beijing",
    "Egypt": "Cairo",
    "France": "Paris",
    "Germany": "Berlin",
    "Greece": "Athens",
    "Ireland": "Dublin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
    "Portugal": "Lisbon",
    "Russia": "Moscow",
    "Spain": "Madrid",
    "Sweden": "Stockholm",
}
# The model's own distribution, whatever its generation_config.json says.
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1, "max_tokens": 10}
CLIP = 0.2


@dataclass
class Rollout:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # as the server sampled them
    text: str
    reward: float
    advantage: float = 0


def reward_of(choice: Json, capital: str) -> float:
    """1 for an answer that is right, and that ends in time."""
    return float(capital in choice["message"]["content"] and choice["finish_reason"] == "stop")


def sample_group(server: WeightSender, country: str, size: int, seed: int) -> list[Rollout]:
    """The choices share the work on their prompt. The same seed and weights repeat them."""
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Name the capital of {country}."},
    ]
    body = {"messages": messages, "n": size, "seed": seed, **SAMPLING}
    reply = server.call("/v1/chat/completions", body | {"logprobs": True, "return_token_ids": True})
    group = [
        Rollout(
            prompt=reply["prompt_token_ids"],
            tokens=choice["token_ids"],
            logprobs=[token["logprob"] for token in choice["logprobs"]["content"]],
            text=choice["message"]["content"],
            reward=reward_of(choice, CAPITALS[country]),
        )
        for choice in reply["choices"]
    ]
    rewards = [rollout.reward for rollout in group]
    mean, spread = statistics.mean(rewards), statistics.pstdev(rewards)
    for rollout in group:
        rollout.advantage = (rollout.reward - mean) / (spread + 1e-4)
    return group


def padded(rows: list[list[int]] | list[list[float]], device: str) -> torch.Tensor:
    tensors = [torch.tensor(row, device=device) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


def group_loss(model: torch.nn.Module, group: list[Rollout], device: str) -> torch.Tensor:
    """The clipped objective. The ratio also corrects for the two programs' rounding."""
    tokens = padded([rollout.tokens for rollout in group], device)
    sampled = padded([rollout.logprobs for rollout in group], device)
    real = padded([[1] * len(rollout.tokens) for rollout in group], device)
    advantages = padded([[rollout.advantage] for rollout in group], device)
    prompts = padded([rollout.prompt for rollout in group], device)

    # The padding comes last, so no real token attends to it.
    inputs = torch.cat([prompts, tokens[:, :-1]], dim=1)
    logits = model(inputs, logits_to_keep=tokens.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio = (logprobs - sampled).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss: torch.Tensor = -((gain * real).sum(1) / real.sum(1)).mean()
    return loss


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key")
    parser.add_argument("--folder", default="grpo-weights", help="where each step's weights go")
    parser.add_argument("--device", default="cpu", help="the trainer's")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--questions", type=int, default=4, help="in each step")
    parser.add_argument("--group", type=int, default=8, help="answers to each question")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    server, rng = WeightSender(args.url, args.api_key), random.Random(args.seed)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, fused=True)
    # The server may still have an earlier run's weights.
    update = server.through_folder(model, args.folder, version="0")

    for step in range(1, args.steps + 1):
        countries = rng.sample(sorted(CAPITALS), args.questions)
        with ThreadPoolExecutor(args.questions) as pool:
            asked = [
                pool.submit(sample_group, server, country, args.group, rng.getrandbits(32))
                for country in countries
            ]
        groups = [future.result() for future in asked]
        reward = statistics.mean(rollout.reward for group in groups for rollout in group)
        print(
            f"step {step}  {update['system_fingerprint']}  reward {reward:.2f}  "
            f"{groups[0][0].text!r}",
            flush=True,
        )

        for group in groups:
            (group_loss(model, group, args.device) / len(groups)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        update = server.through_folder(model, args.folder, version=str(step))


if __name__ == "__main__":
    main()
