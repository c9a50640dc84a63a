#!/usr/bin/env python3
"""A Llama with a paged KV cache and continuous batching, on Lockstep's PyTorch operators.

    echo '{"prompt": "Once upon a time", "seed": 7}' | examples/continuous_batching.py FOLDER

Each input line has a prompt (text or token ids) and any other fields of Request. For the same
checkpoint, dtype, device and fields, the tokens and log-probabilities are those of
`lockstep generate`, to the bit. It needs torch, safetensors and tokenizers.

The batch has a fixed number of seats, and an empty seat computes one row of padding. So only the
number of rows ever changes: the model compiles once, and one CUDA graph serves all of decode.
"""

import argparse
import json
import sys
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import Tensor

from lockstep.ops import FFN_TILE, attention_workspace, interleave_gate, leaf_bounds, rope_table

ops = torch.ops.lockstep

PAGE_SIZE = 16
Inputs = dict[str, Tensor]


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int = 16
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    ignore_eos: bool = False

    token_ids: list[int] = field(default_factory=list, init=False)
    logprobs: list[float] = field(default_factory=list, init=False)
    pages: list[int] = field(default_factory=list, init=False)
    computed: int = field(default=0, init=False)  # tokens that are in the cache

    def pending(self) -> list[int]:
        return (self.prompt + self.token_ids)[self.computed :]

    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.max_tokens) // PAGE_SIZE)


class Layer:
    """One block's weights, as the kernels want them: matrices in `dtype`, vectors in float32."""

    def __init__(self, weights: dict[str, Tensor], at: str, dtype: torch.dtype) -> None:
        def matrix(name: str) -> Tensor:
            return weights.pop(f"{at}{name}.weight").to(dtype)

        def vector(name: str) -> Any:
            return weights.pop(at + name).float() if at + name in weights else None

        self.attention_gain = vector("input_layernorm.weight")
        self.qkv = torch.cat([matrix(f"self_attn.{x}_proj") for x in "qkv"])
        biases = [vector(f"self_attn.{x}_proj.bias") for x in "qkv"]
        self.qkv_bias = None if biases[0] is None else torch.cat(biases)
        self.out, self.out_bias = matrix("self_attn.o_proj"), vector("self_attn.o_proj.bias")

        self.ffn_gain = vector("post_attention_layernorm.weight")
        self.up = interleave_gate(matrix("mlp.gate_proj"), matrix("mlp.up_proj"))
        biases = [vector("mlp.gate_proj.bias"), vector("mlp.up_proj.bias")]
        self.up_bias = None if biases[0] is None else interleave_gate(*biases)
        down = matrix("mlp.down_proj")
        self.down = torch.nn.functional.pad(down, (0, -down.shape[1] % FFN_TILE))
        self.down_bias = vector("mlp.down_proj.bias")


class Llama:
    def __init__(self, folder: Path, vocab: int, dtype: torch.dtype, device: str) -> None:
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] != "llama":
            raise ValueError(f"this example runs Llama, not {config['model_type']}")
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.eps = config["rms_norm_eps"]
        self.context = config["max_position_embeddings"]
        self.rope = rope_table(folder, self.context).to(device)

        weights = {
            name: tensor.to(device)
            for path in folder.glob("model*.safetensors")
            for name, tensor in safetensors.torch.load(path.read_bytes()).items()
        }
        self.layers = [
            Layer(weights, f"model.layers.{i}.", dtype) for i in range(config["num_hidden_layers"])
        ]
        self.embedding = weights["model.embed_tokens.weight"].to(dtype)
        self.final_gain = weights["model.norm.weight"].float()
        # Rows past the tokenizer's last token are padding, and are never sampled.
        self.head = weights.get("lm_head.weight", self.embedding).to(dtype)[:vocab]

        # Where tensor parallelism could cut the two GEMMs that sum over heads and FFN columns.
        self.out_bounds = leaf_bounds(self.heads, self.head_dim)
        self.down_bounds = leaf_bounds(self.layers[0].down.shape[1] // FFN_TILE, FFN_TILE)

    def step(self, x: Inputs, caches: list[Tensor], workspace: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the rows in `x`, and samples after each seat's last: (tokens, log-probabilities)."""
        rows, seats = x["tokens"].shape[0], x["seeds"].shape[0]
        longest = rows - seats + 1
        batch = (workspace, x["qo_indptr"], x["kv_indptr"], x["kv_indices"], x["kv_last_page_len"])
        heads = (self.heads, self.kv_heads, self.head_dim, PAGE_SIZE)
        ops.attention_plan(*batch, rows, *heads, max_q_len=longest)

        # Each norm first adds the branch before it, and that branch's bias, to the residual.
        branch, bias = self.embedding[x["tokens"]], None
        residual = torch.zeros_like(branch, dtype=torch.float32)
        for layer, cache in zip(self.layers, caches, strict=True):
            h = ops.add_norm(branch, residual, layer.attention_gain, self.eps, bias)
            qkv = ops.linear(h, layer.qkv).view(rows, -1, self.head_dim)
            ops.rope_append(qkv, cache, x["slots"], x["positions"], self.rope, layer.qkv_bias)
            h = ops.attention_run(*batch, qkv[:, : self.heads], cache, max_q_len=longest)
            branch = ops.linear_tree(h.flatten(1), layer.out, self.out_bounds)

            h = ops.add_norm(branch, residual, layer.ffn_gain, self.eps, layer.out_bias)
            h = ops.linear(h, layer.up, "swiglu", layer.up_bias)
            branch, bias = ops.linear_tree(h, layer.down, self.down_bounds), layer.down_bias

        last = x["qo_indptr"][1:] - 1
        h = ops.add_norm(branch[last], residual[last], self.final_gain, self.eps, bias)
        options = {name: x[name] for name in ("temperature", "top_k", "top_p")}
        picks = ops.sample(ops.logits(h, self.head), x["lengths"], x["seeds"], **options)
        return picks[0], picks[1]


class Engine:
    """Requests take a seat and their pages as soon as both are free, and leave when they end."""

    def __init__(
        self, model: Llama, eos: set[int], seats: int, max_rows: int, pages: int, compile: bool
    ) -> None:
        self.model, self.eos, self.max_rows, self.n_pages = model, eos, max(max_rows, seats), pages
        self.seats: list[Request | None] = [None] * seats
        self.waiting: deque[Request] = deque()
        self.free_pages = list(range(pages))

        self.device = model.embedding.device
        shape = (pages, 2, model.kv_heads, PAGE_SIZE, model.head_dim)
        self.caches = [model.embedding.new_zeros(shape) for _ in model.layers]
        heads = (model.heads, model.kv_heads, model.head_dim, PAGE_SIZE)
        self.workspace = attention_workspace(seats, self.max_rows, pages, *heads, self.device)

        self.forward = torch.compile(model.step, fullgraph=True) if compile else model.step
        self.graph: torch.cuda.CUDAGraph | None = None
        self.replays = 0

        # A step of empty seats writes nothing. Run one to compile, and record one for decode.
        self.graph_inputs = self.upload(self.describe([1] * seats))
        self.forward(self.graph_inputs, self.caches, self.workspace)
        if self.device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.graph_outputs = self.forward(self.graph_inputs, self.caches, self.workspace)

    def submit(self, request: Request) -> None:
        room = min(self.model.context, self.n_pages * PAGE_SIZE)
        if not request.prompt or not 0 < request.max_tokens <= room - len(request.prompt):
            raise ValueError(f"a request needs a prompt and output, of up to {room} tokens in all")
        if not all(0 <= token < len(self.model.embedding) for token in request.prompt):
            raise ValueError("the prompt has a token that the model lacks")
        self.waiting.append(request)

    def schedule(self) -> list[int]:
        """Each seat's rows: one, and for prompts as many more as the step has room for."""
        for i, seated in enumerate(self.seats):
            if self.waiting and not seated:
                if self.waiting[0].pages_needed() > len(self.free_pages):
                    break
                request = self.seats[i] = self.waiting.popleft()
                request.pages = [self.free_pages.pop() for _ in range(request.pages_needed())]

        counts, spare = [], self.max_rows - len(self.seats)
        for seated in self.seats:
            more = min(spare, len(seated.pending()) - 1) if seated else 0
            counts.append(1 + more)
            spare -= more
        return counts

    def describe(self, counts: list[int]) -> Inputs:
        """The step's inputs, on the host. Padding has no slot, no pages and nothing to sample."""
        tokens, slots, lengths, pages = [], [], [], []
        positions: list[int] = []
        for request, count in zip(self.seats, counts, strict=True):
            if request:
                new = range(request.computed, request.computed + count)
                tokens += request.pending()[:count]
                positions += new
                slots += [request.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in new]
                lengths.append(new.stop)
                pages.append(request.pages[: -(-new.stop // PAGE_SIZE)])
            else:
                tokens, positions, slots = [*tokens, 0], [*positions, 0], [*slots, -1]
                lengths.append(-1)
                pages.append([])

        indices = [page for own in pages for page in own]
        requests = [request or Request([]) for request in self.seats]
        integers = {
            "tokens": tokens,
            "positions": positions,
            "slots": slots,
            "lengths": lengths,
            "qo_indptr": [0, *accumulate(counts)],
            "kv_indptr": [0, *accumulate(map(len, pages))],
            "kv_indices": indices + [0] * (self.n_pages - len(indices)),
            "kv_last_page_len": [(length - 1) % PAGE_SIZE + 1 for length in lengths],
            "top_k": [r.top_k for r in requests],
        }
        return {name: torch.tensor(v, dtype=torch.int32) for name, v in integers.items()} | {
            "seeds": torch.tensor([r.seed for r in requests], dtype=torch.int64),
            "temperature": torch.tensor([r.temperature for r in requests], dtype=torch.float32),
            "top_p": torch.tensor([r.top_p for r in requests], dtype=torch.float32),
        }

    def upload(self, inputs: Inputs) -> Inputs:
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        for name in ("tokens", "positions", "slots"):
            torch._dynamo.maybe_mark_dynamic(inputs[name], 0)
        return inputs

    def step(self) -> None:
        counts = self.schedule()
        inputs = self.describe(counts)
        if self.graph and max(counts) == 1:
            for name, tensor in inputs.items():
                self.graph_inputs[name].copy_(tensor)
            self.graph.replay()
            self.replays += 1
            outputs = self.graph_outputs
        else:
            outputs = self.forward(self.upload(inputs), self.caches, self.workspace)

        tokens, logprobs = (output.tolist() for output in outputs)
        for i, request in enumerate(self.seats):
            if request and self.advance(request, counts[i], tokens[i], logprobs[i]):
                self.free_pages += request.pages
                self.seats[i] = None

    def advance(self, request: Request, rows: int, token: int, logprob: float) -> bool:
        """Takes in a step's result, and says whether the request has ended."""
        request.computed += rows
        if request.pending():  # The prompt goes on, so the sample is not needed.
            return False
        if token < 0:
            raise ValueError("a sampling field is out of range, or the logits are not finite")
        request.token_ids.append(token)
        request.logprobs.append(logprob)
        stops = token in self.eos and not request.ignore_eos
        return stops or len(request.token_ids) == request.max_tokens

    def run(self, requests: list[Request]) -> None:
        for request in requests:
            self.submit(request)
        while self.waiting or any(self.seats):
            self.step()


def eos_ids(folder: Path) -> set[int]:
    found = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        ids = json.loads(path.read_text()).get("eos_token_id") if path.exists() else None
        found |= set(ids if isinstance(ids, list) else [] if ids is None else [ids])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a checkpoint in the Hugging Face format")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--seats", type=int, default=8, help="requests in a step")
    parser.add_argument("--max-rows", type=int, default=512, help="tokens in a step")
    parser.add_argument("--pages", type=int, default=256, help=f"of {PAGE_SIZE} tokens each")
    parser.add_argument("--eager", action="store_true", help="do without torch.compile")
    args = parser.parse_args()
    if min(args.seats, args.max_rows, args.pages) < 1:
        parser.error("--seats, --max-rows and --pages must be positive")

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    vocab = max(tokenizer.get_vocab().values()) + 1
    model = Llama(args.folder, vocab, getattr(torch, args.dtype), args.device)
    eos = eos_ids(args.folder)
    engine = Engine(model, eos, args.seats, args.max_rows, args.pages, compile=not args.eager)

    lines = [json.loads(line) for line in sys.stdin if line.strip()]
    for line in lines:
        if isinstance(line["prompt"], str):
            line["prompt"] = tokenizer.encode(line["prompt"]).ids
    requests = [Request(**line) for line in lines]
    engine.run(requests)
    for r in requests:
        text = tokenizer.decode(r.token_ids)
        print(json.dumps({"text": text, "token_ids": r.token_ids, "logprobs": r.logprobs}))


if __name__ == "__main__":
    main()
