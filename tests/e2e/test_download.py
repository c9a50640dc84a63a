"""Downloads from a mock of the Hugging Face hub on loopback, into an empty cache."""

import base64
import fcntl
import hashlib
import json
import os
import pty
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import checkpoints
import huggingface_hub
import pytest

NAME = "acme/tiny"
FOLDER = "models--acme--tiny"
WEIGHTS = "model.safetensors"
TOKEN = "hf_secret"
SMALL_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json"}


def etag(name, data):
    if name.endswith((".safetensors", ".bin")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As on the real hub, a small file redirects within the site, and a large one to storage."""

    def log_message(self, *args):
        pass

    def reply(self, status, headers=(), body=b"a page that is not the file"):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.tokens.append((self.server, self.headers["Authorization"]))
        if hub.refusals:
            hub.refused_at = time.monotonic()
            return self.reply(*hub.refusals.pop(0))
        hub.waited = hub.waited or time.monotonic() - hub.refused_at
        if path.startswith("/bytes/"):
            return self.send_file(unquote(path.removeprefix("/bytes/")))
        if not path.startswith(f"/{NAME}/resolve/"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        return self.describe(*map(unquote, path.split("/", 5)[4:]))

    do_HEAD = do_GET

    def describe(self, revision, name):
        hub = self.server.hub
        if revision not in ("main", "refs/pr/1", hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": hub.commit}
        if name not in hub.files:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        tag = etag(name, hub.files[name])
        if len(tag) == 40:
            return self.reply(307, headers | {"Location": f"/bytes/{quote(name)}"})
        headers |= {"X-Linked-Etag": f'"{tag}"', "X-Linked-Size": len(hub.files[name])}
        headers |= {
            "Location": f"{hub.storage.url}/bytes/{quote(name)}",
            "ETag": '"of-the-redirect"',
        }
        return self.reply(302, headers | hub.weight_headers)

    def send_file(self, name):
        hub, data = self.server.hub, self.server.hub.files[name]
        headers = {"ETag": f'W/"{etag(name, data)}"'}
        if self.command == "HEAD":
            return self.reply(200, headers, data)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        hub.downloads.append((name, start))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        headers["Content-Length"] = len(data) - start
        faults = hub.faults.get(name)
        body = faults.pop(0)(data[start:]) if faults else data[start:]
        headers["Content-Length"] = max(len(body), headers["Content-Length"])
        return self.reply(206 if start else 200, headers, body)


class Hub:
    def __init__(self, lockstep, home, files):
        self.lockstep, self.home, self.files = lockstep, home, files
        self.repository = home / "hub" / FOLDER
        self.commit, self.gated, self.ranges = "a" * 40, False, True
        self.refusals = []  # (status, headers) for the next requests
        self.refused_at = self.waited = 0  # from the last refusal to the next request
        self.faults = {}  # file: functions that spoil its next bodies
        self.weight_headers = {}
        self.downloads, self.tokens, self.servers = [], [], []
        self.site, self.storage = self.serve(), self.serve()

    def serve(self, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.url = self, f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return server

    def environment(self, **extra):
        marks = ("HF_", "HUGGING", "TRANSFORMERS_", "_PROXY", "_CA_BUNDLE", "SSL_CERT_")
        unset = {name: None for name in os.environ if any(m in name.upper() for m in marks)}
        return unset | {"HF_HOME": self.home, "HF_ENDPOINT": self.site.url + "/"} | extra

    def arguments(self, *flags, name=NAME):
        return "generate", name, "Hi", "--max-tokens", 4, "--temperature", 0, *flags

    def run(self, *flags, name=NAME, status=0, **env):
        arguments = self.arguments(*flags, name=name)
        return self.lockstep.run(*arguments, env=self.environment(**env), status=status)

    def error(self, *flags, **options):
        done = self.run(*flags, status=None, **options)
        assert done.returncode in (1, 2), done.stderr
        return done.stderr

    def snapshot(self):
        folder = self.repository / "snapshots" / self.commit
        return {str(p.relative_to(folder)): p for p in folder.rglob("*") if not p.is_dir()}

    def blob(self, name, suffix=""):
        return self.repository / "blobs" / (etag(name, self.files[name]) + suffix)

    def weight_starts(self):
        return [start for name, start in self.downloads if name == WEIGHTS]


def model_files(folder, files=1):
    variant = checkpoints.Variant(layers=1, heads=2, ffn=64, vocab=300, files=files)
    return {path.name: path.read_bytes() for path in checkpoints.write(variant, folder).iterdir()}


@pytest.fixture
def hub(lockstep, tmp_path):
    extras = {"README.md": b"# Tiny", "pytorch_model.bin": b"pickle"}
    hub = Hub(lockstep, tmp_path / "home", model_files(tmp_path / "model") | extras)
    yield hub
    for server in hub.servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def dead_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_needed_files_land_in_the_standard_layout(hub, tmp_path):
    assert hub.run().stdout == hub.run(name=tmp_path / "model").stdout
    assert set(hub.snapshot()) == SMALL_FILES | {WEIGHTS}
    for name, link in hub.snapshot().items():
        assert os.readlink(link) == f"../../blobs/{hub.blob(name).name}"
        assert link.read_bytes() == hub.files[name]
    assert (hub.repository / "refs" / "main").read_text() == hub.commit
    assert (hub.repository / ".no_exist" / hub.commit / "generation_config.json").exists()
    assert not list(hub.repository.rglob("*.incomplete"))


def test_huggingface_hub_reads_the_cache(hub):
    hub.run()
    cache = hub.home / "hub"
    scan = huggingface_hub.scan_cache_dir(cache)
    assert scan.warnings == []
    assert [(repo.repo_id, repo.nb_files) for repo in scan.repos] == [(NAME, 4)]
    path = huggingface_hub.hf_hub_download(NAME, WEIGHTS, cache_dir=cache, local_files_only=True)
    assert path == str(hub.snapshot()[WEIGHTS])


def test_cache_serves_later_runs(hub, dead_url):
    text = hub.run().stdout
    hub.tokens.clear()
    assert hub.run(HF_HUB_OFFLINE=1).stdout == text
    assert hub.run("--revision", hub.commit).stdout == text
    assert hub.tokens == [], "neither needs the network"

    hub.downloads.clear()
    assert "using the cached copy" in hub.run(HF_ENDPOINT=dead_url).stderr
    hub.commit = "b" * 40
    hub.files["config.json"] += b"\n"
    assert hub.run().stdout == text
    assert hub.downloads == [("config.json", 0)], "a new commit shares the old one's blobs"
    assert (hub.repository / "refs" / "main").read_text() == hub.commit


def test_shards_of_a_revision_with_slashes(hub, tmp_path):
    files = model_files(tmp_path / "sharded", files=3)
    hub.files = {name.replace("model-00002", "in here/2"): data for name, data in files.items()}
    index = "model.safetensors.index.json"
    hub.files[index] = files[index].replace(b"model-00002", b"in here/2")
    hub.run("--revision", "refs/pr/1")
    assert {name: link.read_bytes() for name, link in hub.snapshot().items()} == hub.files
    assert (hub.repository / "refs" / "refs" / "pr" / "1").read_text() == hub.commit


def test_a_file_with_only_a_vision_encoder_is_not_fetched(hub, tmp_path):
    hub.files = model_files(tmp_path / "sharded", files=2)
    index = json.loads(hub.files["model.safetensors.index.json"])
    index["weight_map"]["model.vision_tower.weight"] = "vision.safetensors"
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.files["vision.safetensors"] = b"an encoder"
    hub.run()
    assert set(hub.files) - set(hub.snapshot()) == {"vision.safetensors"}


def test_a_tokenizer_of_its_own_comes_without_weights(hub, tmp_path):
    folder = tmp_path / "model"
    text = hub.run(name=folder).stdout
    (folder / "tokenizer.json").unlink()
    del hub.files["config.json"]
    assert hub.run("--tokenizer", NAME, name=folder).stdout == text
    assert set(hub.snapshot()) == {"tokenizer.json", "tokenizer_config.json"}
    assert "--tokenizer: " in hub.error(
        "--tokenizer", NAME, "--tokenizer-revision", "x", name=folder
    )


def test_overrides_count_before_the_weights_are_fetched(hub):
    hub.files["config.json"] = hub.files["config.json"].replace(b'"llama"', b'"own"')
    assert "model_type own" in hub.error()
    hub.run("--hf-overrides", '{"model_type": "llama"}')


def test_an_adapter_is_refused_before_the_weights_are_fetched(hub):
    hub.files["adapter_config.json"] = b"{}"
    assert "PEFT adapter" in hub.error() and hub.weight_starts() == []
    hub.run("--ignore-adapter")


def test_dummy_weights_and_token_ids_need_only_the_config(hub):
    flags = "--load-format", "dummy", "--skip-tokenizer-init"
    hub.lockstep.generate(NAME, [{"prompt": [1], "max_tokens": 1}], *flags, env=hub.environment())
    assert hub.downloads == [("config.json", 0)]
    assert "lacks tokenizer.json" in hub.error(HF_HUB_OFFLINE="true")


def test_tiktoken_file_stands_in_for_tokenizer_json(hub):
    del hub.files["tokenizer.json"]
    rows = (b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    hub.files["cl100k_base.tiktoken"] = b"".join(rows)
    hub.run()
    assert "cl100k_base.tiktoken" in hub.snapshot()
    hub.run(HF_HUB_OFFLINE="true")


@pytest.mark.parametrize(
    ("variable", "under"),
    [
        ("HF_HUB_CACHE", ""),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_cache_location(hub, tmp_path, variable, under):
    del hub.files["tokenizer.json"]  # The config is enough to show where.
    hub.error(**{"HF_HOME": None, "XDG_CACHE_HOME": None, variable: tmp_path / "there"})
    assert (tmp_path / "there" / under / FOLDER / "blobs" / hub.blob("config.json").name).exists()


@pytest.mark.parametrize("source", ["variable", "saved login"])
def test_token_reaches_the_hub_and_not_its_storage(hub, source):
    hub.gated = True
    assert f"gated: accept its licence at {hub.site.url}/{NAME}" in hub.error()
    hub.tokens.clear()
    if source == "saved login":
        hub.home.mkdir(exist_ok=True)
        (hub.home / "token").write_text(TOKEN + "\n")
    assert TOKEN not in hub.run(HF_TOKEN=TOKEN if source == "variable" else "").stderr
    assert set(hub.tokens) == {(hub.site, f"Bearer {TOKEN}"), (hub.storage, None)}


@pytest.mark.parametrize(("ranges", "starts"), [(True, [0, 1000, 3000]), (False, [0, 0, 0])])
def test_broken_transfers_and_busy_servers_are_retried(hub, ranges, starts):
    hub.ranges = ranges
    hub.refusals = [(503,), (429,)]
    hub.faults[WEIGHTS] = [lambda body: body[:1000], lambda body: body[:2000]]
    hub.run()
    assert hub.weight_starts() == starts
    assert hub.blob(WEIGHTS).read_bytes() == hub.files[WEIGHTS]


@pytest.mark.parametrize(
    "headers",
    [
        {"RateLimit": '"api";r=0;t=1'},
        {"ratelimit": '"pages";r=7;t=90, "resolvers"; t=1; r=0', "Retry-After": 1},
        {"Retry-After": 2, "RateLimit-Policy": '"fixed window";"api";q=500;w=300'},
    ],
)
def test_a_rate_limit_is_waited_out(hub, headers):
    hub.refusals = [(429, headers)]
    assert "(HTTP status 429), and allows more with HF_TOKEN; waiting" in hub.run().stderr
    assert 2 <= hub.waited < 90


@pytest.mark.parametrize("headers", [{"Retry-After": 3601}, {"RateLimit": '"api";r=0;t=3600'}])
def test_a_wait_that_is_too_long_is_not_cut_short(hub, headers):
    hub.refusals = [(429, headers)]
    assert "try again in 3601 s" in hub.error()
    assert len(hub.tokens) == 1


def test_a_commit_that_was_cached_in_part_is_completed(hub):
    hub.files["generation_config.json"] = b'{"eos_token_id": 7}'
    hub.run()
    hub.snapshot()["generation_config.json"].unlink()
    hub.run("--revision", hub.commit)
    assert "generation_config.json" in hub.snapshot()


@pytest.mark.parametrize(
    ("left", "starts"),
    [
        pytest.param(lambda data: data[:5000], [5000], id="a start"),
        pytest.param(lambda data: bytes(5000), [5000, 0], id="a damaged start"),
        pytest.param(lambda data: data, [], id="all of it"),
        pytest.param(lambda data: data + b"more", [0], id="too much"),
    ],
)
def test_an_earlier_run_is_resumed(hub, left, starts):
    hub.blob(WEIGHTS).parent.mkdir(parents=True)
    hub.blob(WEIGHTS, ".incomplete").write_bytes(left(hub.files[WEIGHTS]))
    hub.run()
    assert hub.weight_starts() == starts
    assert hub.blob(WEIGHTS).read_bytes() == hub.files[WEIGHTS]


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (WEIGHTS, lambda body: body[:-1] + b"!", "does not match its checksum"),
        ("tokenizer.json", lambda body: body[:-1] + b" ", "does not match its checksum"),
        (WEIGHTS, lambda body: body + b"!", "more bytes than it announced"),
    ],
    ids=["SHA-256", "Git's SHA-1", "too long"],
)
def test_wrong_bytes_never_enter_the_cache(hub, name, fault, message):
    hub.faults[name] = [fault]
    stderr = hub.error()
    assert f"cannot download {name}" in stderr and message in stderr
    assert not list(hub.blob(name).parent.glob(hub.blob(name).name + "*"))
    assert name not in hub.snapshot()


def test_waits_for_another_downloader(hub):
    lock = hub.home / "hub" / ".locks" / FOLDER / f"{hub.blob(WEIGHTS).name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = hub.lockstep.start(*hub.arguments(), env=hub.environment())
        waited = any("waiting for another process" in line for line in process.stderr)
        hub.blob(WEIGHTS).write_bytes(hub.files[WEIGHTS])
    process.communicate(timeout=60)
    assert waited and process.returncode == 0
    assert hub.weight_starts() == []


def test_a_terminal_gets_a_bar(hub):
    hub.faults[WEIGHTS] = [lambda body: time.sleep(0.2) or body]
    ours, theirs = pty.openpty()
    hub.lockstep.run(*hub.arguments(), env=hub.environment(TERM="xterm"), stderr=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"\rmodel.safetensors [" in terminal.read(1 << 16)


def test_proxy(hub, dead_url):
    proxy = hub.serve()
    hub.run(HF_ENDPOINT=dead_url, http_proxy=proxy.url)
    assert {server for server, _ in hub.tokens} == {proxy}


def test_certificates_are_checked_against_the_named_bundle(hub, tmp_path):
    pem = tmp_path / "hub.pem"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    hub.site = hub.serve(tls)
    assert "cannot trust" in hub.error()
    assert "not https" in hub.error(REQUESTS_CA_BUNDLE=pem), "storage is still plain HTTP"
    hub.storage = hub.serve(tls)
    hub.run(SSL_CERT_FILE=pem)


def without(*names):
    return lambda hub: [hub.files.pop(name) for name in names]


def with_index(file):
    def change(hub):
        del hub.files[WEIGHTS]
        hub.files[WEIGHTS + ".index.json"] = b'{"weight_map": {"a": "%s"}}' % file.encode()

    return change


def with_settings(quantization):
    def change(hub):
        config = json.loads(hub.files["config.json"]) | {"quantization_config": quantization}
        hub.files["config.json"] = json.dumps(config).encode()

    return change


ACT_ORDER_IN_COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 128, "actorder": "group"}}},
}
HUB_FAULTS = {
    "act-order": (with_settings({"quant_method": "gptq", "desc_act": True}), "act-order"),
    "actorder": (with_settings(ACT_ORDER_IN_COMPRESSED_TENSORS), "act-order"),
    "ModelOpt's own file": (
        lambda hub: hub.files.update({"hf_quant_config.json": b'{"quant_algo": "W4A8_AWQ"}'}),
        "W4A8_AWQ",
    ),
    "no config": (without("config.json"), "acme/tiny has no config.json"),
    "no tokenizer": (without("tokenizer.json"), "has no tokenizer.json"),
    "pickle only": (without(WEIGHTS), "only pickled weights"),
    "no weights": (without(WEIGHTS, "pytorch_model.bin"), "has no model.safetensors"),
    "missing shard": (with_index("gone.safetensors"), "has no gone.safetensors"),
    "shard outside": (with_index("../up.safetensors"), "not a file inside the folder"),
    "unsupported": (lambda hub: hub.files.update({"config.json": b'{"model_type": "t5"}'}), "t5"),
    "disk full": (lambda hub: hub.weight_headers.update({"X-Linked-Size": 2**49}), "disk space"),
    "path as tag": (lambda hub: hub.weight_headers.update({"X-Linked-Etag": "../x"}), "no usable"),
    "path as commit": (lambda hub: setattr(hub, "commit", "../x"), "named no commit"),
    "redirect loop": (lambda hub: hub.refusals.extend([(302, {"Location": "/"})] * 20), "too many"),
    "outage": (lambda hub: hub.refusals.extend([(500,)] * 20), "HTTP status 500"),
    "cache is a file": (lambda hub: hub.home.touch(), "cannot write"),
}


@pytest.mark.parametrize("fault", HUB_FAULTS)
def test_refused_before_any_weights_are_downloaded(hub, fault):
    change, message = HUB_FAULTS[fault]
    change(hub)
    assert message in hub.error()
    assert {server for server, _ in hub.tokens} == {hub.site}


def test_quantization_is_checked_before_the_weights_are_fetched(hub):
    assert "this one is not quantised" in hub.error("--quantization", "awq")
    assert WEIGHTS not in dict(hub.downloads)


MISTAKES = {
    "unknown model": ((), {"name": "acme/other"}, "does not offer such a model"),
    "unknown revision": (("--revision", "v9?x"), {}, 'has no revision "v9?x"'),
    "revision as a path": (("--revision", "../x"), {}, "not a branch, tag or commit"),
    "missing folder": ((), {"name": "./no/such"}, "neither a folder"),
    "name with a query": ((), {"name": "acme/tiny?x=1"}, "neither a folder"),
    "name that aliases another": ((), {"name": "acme--tiny"}, "neither a folder"),
    "a file": ((), {"name": __file__}, "is a file"),
    "offline": ((), {"HF_HUB_OFFLINE": 1}, "HF_HUB_OFFLINE is set"),
    "endpoint without a scheme": ((), {"HF_ENDPOINT": "/hub"}, "HF_ENDPOINT must be"),
    "token of two lines": ((), {"HF_TOKEN": TOKEN + "\nX: y"}, "HF_TOKEN does not hold one"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_named_and_leave_nothing(hub, mistake):
    flags, options, message = MISTAKES[mistake]
    stderr = hub.error(*flags, **options)
    assert message in stderr and TOKEN not in stderr
    assert not hub.home.exists()
