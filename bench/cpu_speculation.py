"""Times GPT-2 on the CPU, plain and with each kind of speculation, and writes the table of
acceptance and speed into docs/speculation.md."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from common import ROOT, Json, say, write_whole
from common.markdown import NONE, table

MODEL, DRAFT = "openai-community/gpt2", "distilbert/distilgpt2"
DRAFTS = 2
TABLE_PLACE = re.compile(r"(?<=<!-- bench: cpu-speculation -->\n).*?(?=<!-- /bench -->)", re.DOTALL)
TEMPERATURES = {"Greedy": 0.0, "Sampled": 1.0}
PROMPTS = (
    "The committee met on Tuesday to discuss the new bridge, and",
    "To make a good loaf of bread, you first need to",
    "In 1859, a young doctor arrived in the port of Lisbon with",
    "The most surprising result of the study was that",
)


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    results: list[Json]
    rate: float  # tokens a second
    counts: list[int]  # rounds, drafted, accepted and emitted; empty for plain decoding


def generate(lockstep: Path, model: str, tokens: int, temperature: float, *flags: str) -> Outcome:
    """One request at a time, since that is where speculation has the most to gain."""
    lines = "".join(json.dumps({"prompt": p, "seed": i}) + "\n" for i, p in enumerate(PROMPTS))
    command = [str(lockstep), "generate", model, "--device=cpu", "--input=-", "--max-num-seqs=1"]
    command += ["--ignore-eos", f"--max-tokens={tokens}", f"--temperature={temperature}", *flags]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    rate = re.search(r"([\d.]+) tokens/s", done.stderr)
    if done.returncode or not rate:
        raise Failed(f"{' '.join(command)} failed:\n{done.stderr}")
    counts = re.search(
        r"(\d+) rounds: (\d+) tokens drafted, (\d+) accepted .*?(\d+) emitted", done.stderr
    )
    results = [json.loads(line) for line in done.stdout.split("\n") if line]
    return Outcome(results, float(rate[1]), list(map(int, counts.groups())) if counts else [])


def download(lockstep: Path, name: str, cache: Path) -> Path:
    generate(lockstep, name, 1, 0, f"--download-dir={cache}")
    repository = cache / f"models--{name.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs/main").read_text(encoding="utf-8").strip()


def write_useless_draft(draft: Path, folder: Path) -> None:
    """The draft with the halves of its embedding swapped: as slow, and as good as never right."""
    shutil.copy(draft / "config.json", folder)
    with open(
        shutil.copyfile(draft / "model.safetensors", folder / "model.safetensors"), "r+b"
    ) as f:
        header = json.loads(f.read(int.from_bytes(f.read(8), "little")))
        (tensor,) = (value for name, value in header.items() if name.endswith("wte.weight"))
        (start, end), rows = tensor["data_offsets"], tensor["shape"][0]
        place, half = f.seek(start, os.SEEK_CUR), (end - start) // rows * (rows // 2)
        data = f.read(end - start)
        f.seek(place)
        f.write(data[half:] + data[:half])


def cells(outcome: Outcome, plain: Outcome) -> list[str]:
    rounds, drafted, accepted, emitted = outcome.counts or [0] * 4
    return [
        f"{rounds:,}" if outcome.counts else NONE,
        f"{accepted / drafted:.0%}" if rounds else NONE,
        f"{emitted / rounds:.2f}" if rounds else NONE,
        f"{outcome.rate:.1f}",
        f"{outcome.rate / plain.rate:.2f}×",
    ]


def measure(lockstep: Path, model: Path, draft: Path, useless: Path, tokens: int) -> str:
    drafted, k = f"--draft-model={draft}", f"--num-speculative-tokens={DRAFTS}"
    ways = {
        ("DistilGPT-2", "`match`"): [drafted],
        ("DistilGPT-2", f"`match`, fixed at {DRAFTS}"): [drafted, k, "--fixed-speculation"],
        ("DistilGPT-2", f"`rejection` of {DRAFTS}"): [drafted, k, "--accept=rejection"],
        ("N-grams", "`match`"): ["--ngram"],
        ("N-grams", f"`rejection` of {DRAFTS}"): ["--ngram", k, "--accept=rejection"],
        ("A useless model", "`match`"): [f"--draft-model={useless}"],
    }
    rows = []
    for kind, temperature in TEMPERATURES.items():
        plain = generate(lockstep, str(model), tokens, temperature)
        rows.append([kind, "None", "", *cells(plain, plain)])
        for labels, flags in ways.items():
            outcome = generate(lockstep, str(model), tokens, temperature, *flags)
            exact = temperature == 0 or "--accept=rejection" not in flags
            if exact and outcome.results != plain.results:
                raise Failed(f"{' '.join(flags)} changed the output at temperature {temperature}")
            rows.append(["", *labels, *cells(outcome, plain)])
            say(f"{kind}, {', '.join(labels)}: {outcome.rate} tokens/s, against {plain.rate}")
    heads = ("Decoding", "Drafts", "Accepted by", "Rounds", "Accepted", "Tokens a round")
    return table((*heads, "Tokens/s", "Speed"), rows, 3)


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else os.uname().machine}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/speculation", description=__doc__)
    add = parser.add_argument
    build = os.environ.get("LOCKSTEP_BUILD", ROOT / "build")
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    cache = os.environ.get("HF_HUB_CACHE", home / "hub")
    add("--build", type=Path, default=build, metavar="FOLDER", help="Lockstep's build folder")
    add("--download-dir", type=Path, default=cache, metavar="FOLDER", help="for the two models")
    add("--max-tokens", type=int, default=80, metavar="N", help="of each answer (default: 80)")
    add("--page", type=Path, default=ROOT / "docs/speculation.md", metavar="FILE", help="to fill")
    options = parser.parse_args()

    lockstep, page = options.build / "bin/lockstep", options.page.read_text(encoding="utf-8")
    model, draft = (download(lockstep, name, options.download_dir) for name in (MODEL, DRAFT))
    with tempfile.TemporaryDirectory() as useless:
        write_useless_draft(draft, Path(useless))
        text = measure(lockstep, model, draft, Path(useless), options.max_tokens)
    text += (
        f"\n{len(PROMPTS)} prompts one after another, {options.max_tokens} tokens each, sampled at "
        f"temperature 1. One run of each row, in float32 on {machine()}, {date.today()}.\n"
    )
    print(text, end="")
    write_whole(options.page, TABLE_PLACE.sub(lambda _: f"\n{text}\n", page))


if __name__ == "__main__":
    try:
        main()
    except (Failed, OSError) as error:
        sys.exit(f"bench: {error}")
