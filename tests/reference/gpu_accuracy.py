"""Holds the error of Lockstep's bfloat16 log-probabilities to that of transformers' own bfloat16.

    python tests/reference/gpu_accuracy.py --lockstep build/bin/lockstep --work /tmp/accuracy

bfloat16_error.py has the method. There are two checkpoints:

  trained  a small Llama, trained here on Python's standard library, with text prompts; or --model
  seeded   two layers with the shapes of Llama-3.1-8B, with random prompts

With --families it takes instead the seeded checkpoints of checkpoints.FAMILIES, or those that
are named.

It needs PyTorch, transformers and 3 GB under --work, and no network.
"""

import argparse
import math
import random
import sys
import sysconfig
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from bfloat16_error import Error, Flips, Json, Lockstep, checkpoints, measure

PROMPTS, CONTEXT = 24, 512
FAMILY_PROMPTS, SERVERS = 12, 4

SIZES = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size"
TRAINED = dict(zip(SIZES.split(), (6, 512, 8, 2, 1408), strict=True), vocab_size=8192)
LLAMA_8B = dict(zip(SIZES.split(), (2, 4096, 32, 8, 14336), strict=True), vocab_size=128256)
TINY = dict(zip(SIZES.split(), (2, 128, 2, 1, 256), strict=True), vocab_size=1024)
LLAMA_31_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def new_llama(settings: Json, device: str) -> Any:
    library: Any = transformers
    with torch.device(device):
        return library.LlamaForCausalLM(library.LlamaConfig(rms_norm_eps=1e-5, **settings))


def library_texts() -> list[str]:
    """Python's top-level modules, about 4 MB, in a fixed shuffled order."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in paths]
    random.Random(0).shuffle(texts)
    return [text for text in texts if len(text) > 4000]


def train_tokenizer(texts: list[str], vocab: int) -> Any:
    library: Any = tokenizers
    tokenizer = library.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=vocab, show_progress=False)
    return tokenizer


def train(model: Any, ids: torch.Tensor, seconds: float, batch: int) -> None:
    """The learning rate follows the clock, so that a run of any speed ends annealed."""
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    window = torch.arange(CONTEXT, device=ids.device)
    start, steps, loss = time.monotonic(), 0, torch.tensor(math.nan)
    while (done := (time.monotonic() - start) / seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(steps / 30, 1) * (1 - done)
        rows = ids[torch.randint(len(ids) - CONTEXT, (batch, 1), device=ids.device) + window]
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
            loss = model(rows, labels=rows, use_cache=False).loss
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    print(f"trained for {steps} steps, to a loss of {loss.item():.2f}", flush=True)


def make_trained(args: argparse.Namespace, texts: list[str]) -> Path:
    folder: Path = args.work / "trained"
    sizes = TINY if args.tiny else TRAINED
    tokenizer = train_tokenizer(texts, sizes["vocab_size"])
    ids = [token for encoded in tokenizer.encode_batch(texts) for token in encoded.ids]
    model = new_llama(sizes | {"vocab_size": tokenizer.get_vocab_size()}, args.device)
    train(model, torch.tensor(ids, device=args.device), args.seconds, 2 if args.tiny else 32)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@torch.no_grad()
def make_seeded(args: argparse.Namespace, sizes: Json) -> Path:
    """Scores and logits get a standard deviation of 2 to 2.5, so that neither is near uniform."""
    folder: Path = args.work / "seeded"
    gains = {"q_proj": 1.5, "k_proj": 1.5, "lm_head": 2.5}
    rope = {"rope_parameters": LLAMA_31_ROPE, "max_position_embeddings": 131072}
    model = new_llama(sizes | rope, args.device)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1, 0.2)
        else:
            weight.normal_(0, gains.get(name.split(".")[-2], 1) / weight.shape[1] ** 0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def report(name: str, errors: list[Error | Flips]) -> bool:
    for error in errors:
        print(f"{name:22}{error}", flush=True)
    return all(error.acceptable for error in errors)


def compare_llamas(args: argparse.Namespace, lockstep: Lockstep) -> bool:
    chance, texts = random.Random(0), library_texts()
    held_out = [text[1500 : 1500 + chance.randint(50, 900)] for text in texts[:PROMPTS]]
    trained = args.model or make_trained(args, texts[PROMPTS:])
    passed = report("trained", measure(trained, args.device, lockstep.run(trained, held_out)))

    sizes = TINY if args.tiny else LLAMA_8B
    lengths = [chance.randint(2, 300) for _ in range(PROMPTS - 1)] + [900]
    prompts = [chance.choices(range(sizes["vocab_size"]), k=length) for length in lengths]
    seeded = make_seeded(args, sizes)
    return report("seeded", measure(seeded, args.device, lockstep.run(seeded, prompts))) and passed


def compare_families(args: argparse.Namespace, lockstep: Lockstep) -> bool:
    """Several servers start at once, since starting is most of their time."""
    passed, prompts = True, 2 if args.tiny else FAMILY_PROMPTS
    with ThreadPoolExecutor(SERVERS) as pool:
        runs = {
            name: pool.submit(lockstep.run_variant, name, args.work / name, prompts)
            for name in args.families or checkpoints.FAMILIES
        }
        for name, run in runs.items():
            try:
                passed &= report(name, measure(args.work / name, args.device, run.result()))
            except Exception:
                print(f"{name:22}FAILED\n{traceback.format_exc()}", flush=True)
                passed = False
    return passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lockstep", required=True, help="the program")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the checkpoints")
    parser.add_argument("--model", type=Path, help="a trained checkpoint, in place of training one")
    parser.add_argument("--families", nargs="*", metavar="NAME", help="the seeded families instead")
    parser.add_argument("--seconds", type=float, default=18, help="of training")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small models, to rehearse on a CPU")
    parser.add_argument("flags", nargs="*", help="after --, more flags for lockstep")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    start = time.monotonic()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    # cuDNN's attention builds a plan for each new length, which would take most of the time.
    torch.backends.cuda.enable_cudnn_sdp(False)

    compare = compare_llamas if args.families is None else compare_families
    passed = compare(args, Lockstep(args.lockstep, args.device, args.flags))
    print(f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
