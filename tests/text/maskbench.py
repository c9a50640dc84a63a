"""Runs MaskBench's schemas through the masks, and prints the figures of docs/structured-output.md.

    python tests/text/maskbench.py DATA TOKENIZER [--every 12]

DATA is maskbench/data of guidance-ai/jsonschemabench, and TOKENIZER a model's folder.
"""

import argparse
import json
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import numpy as np
from text_drivers import drive


def is_valid(schema: Any, text: str) -> bool:
    """Fractions are read as decimals, since 0.3 is no multiple of 0.1 in binary."""
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    validator = jsonschema.validators.validator_for(exact)(exact)
    instance = json.loads(text, parse_float=Decimal)
    return bool(validator.is_valid(instance))


def fits_64_bits(schema: Any) -> bool:
    """A request with a larger integer is refused as it is read."""
    integers: list[int] = []
    json.loads(json.dumps(schema), parse_int=lambda text: integers.append(int(text)))
    return all(-(2**63) <= n < 2**63 for n in integers)


def tally(name: str, case: dict[str, Any], reply: dict[str, Any], counts: Counter[str]) -> None:
    counts["schemas accepted"] += 1
    for test, passed in zip(case.get("tests", []), reply["passed"], strict=True):
        kind = "valid" if test["valid"] else "invalid"
        counts[f"{kind} instances {'passed' if passed else 'blocked'}"] += 1
        if passed != test["valid"]:
            print(f"{name}: a mistake on a {kind} instance")
    for sample in reply["samples"]:
        valid = is_valid(case["schema"], sample)
        counts[f"samples that jsonschema {'passes' if valid else 'fails'}"] += 1
        if not valid:
            print(f"{name}: jsonschema fails {sample[:200]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--every", type=int, default=12)
    args = parser.parse_args()

    paths = sorted(args.data.glob("*.json"))[:: args.every]
    cases = {path.name: json.loads(path.read_text()) for path in paths}
    cases = {name: case for name, case in cases.items() if fits_64_bits(case["schema"])}
    requests = [
        {
            "schema": case["schema"],
            "texts": [
                json.dumps(test["data"], ensure_ascii=False) for test in case.get("tests", [])
            ],
            "walks": 2,
        }
        for case in cases.values()
    ]
    counts: Counter[str] = Counter(schemas=len(paths))
    times: list[int] = []
    for name, reply in zip(cases, drive("grammar", requests, args.tokenizer), strict=True):
        if "error" not in reply:
            tally(name, cases[name], reply, counts)
            times += reply["mask_us"]
    for what, count in sorted(counts.items()):
        print(f"{what}: {count}")
    print("microseconds a mask at 50%, 99% and 100%:", np.percentile(times, [50, 99, 100]))


if __name__ == "__main__":
    main()
