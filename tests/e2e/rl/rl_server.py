"""A running `lockstep serve --enable-weight-updates`. It needs no client library, as a GPU host may
have none."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time

import psutil

TIMEOUT = 120
# What a request needs for its reply to be checked against the weights that it names.
TRACED = {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return result


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


class Endpoint:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, method="POST", key=None):
        """Returns the connection, for `read` or `events`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, {"Authorization": f"Bearer {key}"} if key else {})
        return connection

    def post(self, path, body=None, **options):
        return read(self.send(path, body, **options))

    def get(self, path, **options):
        return read(self.send(path, method="GET", **options))

    def complete(self, **body):
        return self.post("/v1/completions", TRACED | body)

    def stream(self, **body):
        return events(self.send("/v1/completions", TRACED | {"stream": True} | body))

    def update(self, folder, version=None):
        body = {"model_path": str(folder), "weight_version": version}
        return self.post("/update_weights_from_disk", body)

    def why_not_ready(self):
        try:
            self.get("/ready")
        except Refused as refusal:
            return refusal.message
        return ""

    def metric(self, name):
        with contextlib.closing(self.send("/metrics", method="GET")) as connection:
            text = connection.getresponse().read().decode()
        return float(re.search(rf"^\w+[_:]{name}{{.*}} (\S+)$", text, re.MULTILINE)[1])

    def await_open(self, choices):
        def count():
            return self.metric("num_requests_running") + self.metric("num_requests_waiting")

        wait_until(lambda: count() == choices, f"{choices} choices are open")

    def sample_a_little(self):
        """Ends a pause for a few tokens. The next is asked for in the same write, so no request can
        run to its end meanwhile, however slow this process is."""
        lines = ["POST /resume HTTP/1.1", "Host: test", ""]
        lines += ["POST /pause?mode=keep&clear_cache=0 HTTP/1.1", "Host: test", "Connection: close"]
        before = self.metric("generation_tokens_total")

        def blink():
            with socket.create_connection(("127.0.0.1", self.port), TIMEOUT) as connection:
                connection.sendall("\r\n".join([*lines, "", ""]).encode())
                while connection.recv(4096):
                    pass
            return self.metric("generation_tokens_total") > before

        wait_until(blink, "a token is sampled")


def check(response):
    if response.status != 200:
        raise Refused(response.status, json.load(response)["error"]["message"])
    return response


def read(connection):
    with contextlib.closing(connection):
        return json.loads(check(connection.getresponse()).read() or "null")


def events(connection):
    with contextlib.closing(connection):
        for line in check(connection.getresponse()):
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


class Server(Endpoint):
    def __init__(self, process, log):
        self.process, self._log = process, log
        super().__init__(int(self.await_log(r"HTTP on http://.*:(\d+)\n")[1]))

    def log(self):
        with open(self._log, errors="replace") as file:
            return file.read()

    def await_log(self, pattern):
        def search():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, self.log()[-4000:]
            return match

        return wait_until(search, f"the log has {pattern}")

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * (child.cmdline()[1:2] == ["worker"])
        return found

    def kill_rank(self, index=0):
        """Returns once the server knows."""
        faults = self.log().count("restarting the workers")
        self.workers()[index].kill()
        wait_until(lambda: self.log().count("restarting the workers") > faults, "it notices")


@contextlib.contextmanager
def serve(program, model, *flags, updates=True, env=None):
    command = [program, "serve", model, "--port", 0, "--threads", 1, "--no-enable-log-requests"]
    command += ["--enable-weight-updates"] * updates + list(flags)
    with tempfile.NamedTemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(list(map(str, command)), env=env, **streams)
        try:
            server = Server(process, log.name)
            server.await_log("ready to serve")
            yield server
            process.terminate()
            assert process.wait(TIMEOUT) == 0
        except BaseException:
            with open(log.name, errors="replace") as file:
                print(file.read()[-4000:])
            raise
        finally:
            process.kill()
            process.wait()
