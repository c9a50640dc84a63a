"""Runs the programs that do the timing, and saves each part's figures as they arrive."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from common import MODELS, Failed, Json, say
from common.results import Results, today

TIMEOUT = 300  # seconds, for any one program


@dataclass
class Run:
    results: Results
    build: Path
    device: str = "cuda"
    models: Path = MODELS
    failures: list[str] = field(default_factory=list)

    def program(self, name: str) -> str:
        return str(self.build / "bin" / name)

    def engine(self, command: str, model: str) -> list[str]:
        flags = [f"--device={self.device}", "--load-format=dummy", "--skip-tokenizer-init"]
        return [self.program("lockstep"), command, str(self.models / model), *flags]

    def bench(self, model: str, *flags: str) -> Json:
        command = [*self.engine("bench", model), *flags, "--output=-"]
        report: Json = json.loads(subprocess.check_output(command, timeout=TIMEOUT))
        return report

    def attempt(self, part: str, measure: Callable[["Run"], Json]) -> None:
        """A failure stops no other part. It drops the old figures, which must not pass for new."""
        self.results.figures.pop(part, None)
        try:
            self.results.figures[part] = measure(self) | {"date": today()}
        except (Failed, OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            say(f"{part}: {type(error).__name__}: {error}")
            self.failures.append(part)
        self.results.save()
