"""Takes each server through its rows. A figure is saved as it comes, and a failure stops no other
row or server."""

import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from common import Failed, Json, say
from common.markdown import duration
from common.results import Results, today

from . import report
from .client import Client
from .rows import MEASURES, Row, warm_up
from .servers import SERVERS, Setup, running


@dataclass
class Run:
    setup: Setup
    results: Results
    model: str  # its name in the results
    failures: list[str] = field(default_factory=list)

    def record(self, server: str, row: Row, figure: Json) -> None:
        self.results.figures.setdefault(self.model, {}).setdefault(server, {})[str(row)] = figure
        self.results.save()
        report.write(self.results)

    def fail(self, server: str, rows: Sequence[Row], error: Exception) -> None:
        """The error replaces an earlier figure, which must not pass for this run's."""
        what = f"{server} {','.join(map(str, rows))}"
        say(f"{what} failed: {error}")
        self.failures.append(what)
        for row in rows:
            self.record(server, row, {"error": str(error)})

    def measure(self, server: str, client: Client, row: Row, origin: Json) -> None:
        start = time.monotonic()
        try:
            figure = MEASURES[row.kind](client, row)
        except (Failed, LookupError, TypeError) as error:  # or a reply of another shape
            self.fail(server, [row], error)
            return
        self.record(server, row, figure | origin)
        times = [line.seconds[server] for line in report.lines({server: {str(row): figure}})]
        shown = ", ".join(map(duration, times)) or figure["changed"]
        say(f"{server} {row}: {shown} (took {time.monotonic() - start:.1f} s)")

    def serve(self, name: str, rows: Sequence[Row]) -> None:
        server, left = SERVERS[name], list(rows)
        log = self.results.folder / re.sub(r"[^\w.-]", "_", f"{self.model}-{name}.log")
        cache = "in use" if self.setup.compile_cache.exists() else "empty"
        flags = shlex.join(self.setup.extra_flags[server.engine])
        say(f"starting {name}")
        try:
            with running(self.setup, server, log) as (client, seconds):
                say(f"{name} gave its first token after {duration(seconds)}")
                origin = {"version": client.version(), "flags": flags, "date": today()}
                if Row("start") in left:
                    start = {"seconds": seconds, "compile_cache": server.engine == "vllm" and cache}
                    self.record(name, Row("start"), start | origin)
                    left.remove(Row("start"))
                if left:
                    warm_up(client, self.setup.context)
                while left:
                    self.measure(name, client, left.pop(0), origin)
        except (Failed, OSError) as error:
            self.fail(name, left, error)
