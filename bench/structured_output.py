"""Times decoding under JSON schemas beside plain decoding, over HTTP, with made-up weights.

    python bench/structured_output.py bench/models/llama-3.1-8b TOKENIZER_JSON

The tokenizer, such as GPT-2's, is padded to the model's vocabulary with pairs of its own words.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

from common import BUILD, Json
from common.markdown import table

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 256


def records(text: Json) -> Json:
    """A list so long that every sequence reaches its length."""
    fields = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "guest"]},
        "tags": {"type": "array", "items": text, "maxItems": 3},
    }
    item = {"properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": {"type": "object", **item}, "minItems": 50}


SCHEMAS = {
    "No schema": None,
    "Records": records({"type": "string"}),
    "With maxLength": records({"type": "string", "maxLength": 200}),
}


def write_model(config_folder: Path, tokenizer_file: Path, folder: Path) -> dict[str, int]:
    """Returns the vocabulary."""
    config = json.loads((config_folder / "config.json").read_text())
    tokenizer = json.loads(tokenizer_file.read_text())
    vocab: dict[str, int] = tokenizer["model"]["vocab"]
    words = [word for word in vocab if word.isalpha() and len(word) <= 6]
    chance = random.Random(0)
    while len(vocab) < config["vocab_size"]:
        vocab.setdefault(chance.choice(words) + chance.choice(words).lstrip("Ġ"), len(vocab))
    config["eos_token_id"] = tokenizer["added_tokens"][0]["id"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return vocab


def await_url(server: "subprocess.Popen[str]") -> str:
    assert server.stderr
    log = ""
    for line in server.stderr:
        log += line
        if "ready to serve" in line:
            return str(re.findall(r"HTTP on (\S+)", log)[0])
    raise SystemExit(log)


def step_seconds(client: list[str], folder: Path, count: int, tokens: int, body: Json) -> float:
    """The median time for each output token, with `count` requests at once."""
    workload = folder / "workload.tsv"
    workload.write_text(f"{PROMPT_TOKENS}\t{tokens}\n" * count)
    seed = random.randrange(1 << 30)  # so that no run finds another's prompts in the cache
    flags = [f"--workload={workload}", f"--extra-body={json.dumps(body)}", f"--seed={seed}"]
    done = subprocess.run([*client, *flags, "--output=-"], capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    figures = json.loads(done.stdout)
    assert figures["output_tokens"] == count * tokens
    return float(figures["time_per_output_token"]["median"])


def measure(client: list[str], folder: Path, quote: int, counts: list[int]) -> list[list[str]]:
    # Made-up weights draw evenly, so the bias ends a string after about 15 tokens.
    plain = {"temperature": 1, "logit_bias": {quote: 9}}
    bodies = [plain | {"structured_outputs": s and {"json": s}} for s in SCHEMAS.values()]
    for body in bodies:
        step_seconds(client, folder, 1, 2, body)
    rows = []
    for count in counts:
        times = [step_seconds(client, folder, count, OUTPUT_TOKENS, body) for body in bodies]
        rows.append([str(count), *(f"{1e3 * t:.2f} ms ({times[0] / t:.1%})" for t in times)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with config.json")
    parser.add_argument("tokenizer", type=Path, help="a byte-level tokenizer.json")
    parser.add_argument("--lockstep", type=Path, default=BUILD / "bin" / "lockstep")
    parser.add_argument("--sequences", type=int, nargs="+", default=[64, 256])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        quote = write_model(args.model, args.tokenizer, folder)['"']
        flags = ["--load-format=dummy", "--port=0", "--disable-log-requests"]
        flags += [f"--max-num-seqs={max(args.sequences)}", "--max-model-len=1024"]
        command = [str(args.lockstep), "serve", name, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                client = [str(args.lockstep), "bench", name, f"--url={await_url(server)}"]
                rows = measure(client, folder, quote, args.sequences)
            finally:
                server.terminate()
                server.communicate()
    print("The time of a step, and the speed as a part of the first's:")
    print(table(["Sequences", *SCHEMAS], rows))


if __name__ == "__main__":
    main()
