"""Talks to a server. All load is timed by `lockstep bench --url`."""

import contextlib
import http.client
import json
import subprocess
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common import Failed, Json

SERVED_NAME = "bench"
MAX_QUOTED = 500

Lengths = Sequence[tuple[int, int]]  # of each request's prompt and output


class Unavailable(Failed):
    """As a server is while it starts."""


@dataclass(frozen=True)
class Client:
    lockstep: Sequence[str]
    model: Path
    host: str
    port: int
    timeout: float

    def ask(self, route: str, request: Json | None = None, timeout: float = 0) -> Json:
        """A GET, or with a request a POST."""
        seconds = timeout if timeout > 0 else self.timeout
        body = None if request is None else json.dumps(request).encode()
        link = http.client.HTTPConnection(self.host, self.port, timeout=seconds)
        try:
            with contextlib.closing(link):
                headers = {"Content-Type": "application/json"}
                link.request("POST" if body else "GET", route, body, headers)
                reply = link.getresponse()
                text = reply.read().decode(errors="replace")
            if reply.status != http.client.OK:
                kind = Unavailable if reply.status == http.client.SERVICE_UNAVAILABLE else Failed
                raise kind(f"{route} answered {reply.status}: {text[:MAX_QUOTED]}")
            answer: Json = json.loads(text)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unavailable(f"no answer from {route}: {error}") from error
        return answer

    def complete(self, fields: Json, timeout: float = 0) -> Json:
        """The one choice of a greedy request."""
        request = {"model": SERVED_NAME, "temperature": 0, "ignore_eos": True} | fields
        choice: Json = self.ask("/v1/completions", request, timeout)["choices"][0]
        return choice

    def version(self) -> str:
        answer = self.ask("/version")
        return str(answer.get("build", answer["version"]))

    def load(self, name: str, lengths: Lengths, *flags: str) -> Json:
        """`name` chooses the tokens, so that every server gets the same ones, and none twice."""
        command = [*self.lockstep, "bench", str(self.model), "--skip-tokenizer-init", *flags]
        command += [f"--url=http://{self.host}:{self.port}", "--workload=-", "--output=-"]
        command += [f"--seed={zlib.crc32(name.encode()) >> 2}", "--log-level=warning"]
        table = "".join(f"{prompt}\t{output}\n" for prompt, output in lengths)
        try:
            done = subprocess.run(
                command,
                input=table,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired as error:
            raise Failed(f"it took longer than --row-timeout, {self.timeout:g} s") from error
        if done.returncode:
            raise Failed(done.stderr.partition("\n")[0] or f"status {done.returncode}")
        report: Json = json.loads(done.stdout)
        return report
