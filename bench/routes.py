"""Counts the experts of a layer that one step touches, on the checkpoint that bench/run serves.

    python3 bench/routes.py gpt-oss-20b

Flags that it does not know go to `lockstep generate`.
"""

import argparse
import base64
import io
import json
import random
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from common import checkpoint
from common.markdown import table
from compare import model as models
from numpy.typing import NDArray

BUILD = Path(__file__).resolve().parents[1] / "build"
BATCHES, PROMPT, STEPS = (1, 8, 32, 64, 256), 128, 32


def generate(command: list[str], vocab: int) -> NDArray[Any]:
    """Routes as [sequence][position][layer][top_k]. They are the same in any batch."""
    rng = random.Random(0)
    fields = {"max_tokens": STEPS + 1, "temperature": 0, "ignore_eos": True}
    fields["return_routed_experts"] = True
    prompts = [rng.choices(range(vocab), k=PROMPT) for _ in range(max(BATCHES))]
    lines = "".join(json.dumps({"prompt": prompt} | fields) + "\n" for prompt in prompts)
    done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    files = (base64.b64decode(json.loads(r)["routed_experts"]) for r in done.stdout.splitlines())
    return np.stack([np.load(io.BytesIO(file)) for file in files])


def touched(steps: NDArray[Any]) -> float:
    """The mean over steps and layers, of [token][step][layer][top_k]."""
    _, n_steps, layers, _ = steps.shape
    return float(np.mean([len(np.unique(steps[:, s, i])) for s, i in np.ndindex(n_steps, layers)]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder, a config file or a name in bench/models/")
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--scratch", type=Path, default=BUILD / "scratch")
    parser.add_argument("--dummy", action="store_true", help="pass --load-format dummy")
    args, flags = parser.parse_known_args()

    model = models.find(args.model)
    folder = models.prepare(model, args.scratch, args.dummy)
    command = [str(args.build / "bin" / "lockstep"), "generate", str(folder), "--input=-"]
    command += ["--skip-tokenizer-init", f"--max-model-len={2 * PROMPT}", *flags]
    routes = generate(command + ["--load-format=dummy"] * args.dummy, model.config["vocab_size"])

    experts, top_k = checkpoint.count_experts(model.config), routes.shape[-1]
    steps = {f"Decode, batch of {n}": routes[:n, PROMPT:] for n in BATCHES}
    steps[f"Prefill, {PROMPT} tokens"] = routes[:, :PROMPT].swapaxes(0, 1)
    rows = [
        [name, f"{touched(step):.1f}", f"{experts * (1 - (1 - top_k / experts) ** len(step)):.1f}"]
        for name, step in steps.items()
    ]
    print(table(("Step", f"Experts touched, of {experts}", "If routes were even"), rows))


if __name__ == "__main__":
    main()
