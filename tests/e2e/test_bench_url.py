"""`lockstep bench --url` against a mock of an OpenAI server, whose token counts are known."""

import asyncio
import json
import socket
import threading
import time

import checkpoints
import pytest
import tokenizers

LENGTHS = [(20, 5), (1, 30), (100, 1), (7, 2)]
KEY = "sesame"


def event(**fields):
    return f"data: {json.dumps(fields)}\r\n\r\n".encode()


def chunk(finish=None):
    return event(choices=[{"text": "é", "finish_reason": finish}], usage=None)


class Mock:
    """Streams max_tokens in chunks of two, and claims 3 cached tokens.

    A request for one of the lengths in FAULTS fails in that way. No reply starts until `gather`
    requests have come.
    """

    def __init__(self):
        self.requests, self.times, self.open, self.most_open = [], [], 0, 0
        self.key, self.usage, self.gather, self.pauses = None, True, 1, (0, 0)
        self.loop, self.gathered = asyncio.new_event_loop(), asyncio.Event()
        start = asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=1024)
        self.server = self.loop.run_until_complete(start)
        self.url = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    async def serve(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers.get("Content-Length", 0)))
        if self.key and headers.get("Authorization") != f"Bearer {self.key}":
            writer.write(b'HTTP/1.1 401 No\r\n\r\n{"error": "Unauthorized"}')
        elif first.startswith("GET /v1/models "):
            writer.write(b'HTTP/1.1 200 OK\r\n\r\n{"data": [{"id": "mock"}]}')
        elif first.startswith("POST /v1/completions "):
            await self.complete(json.loads(body), reader, writer)
        else:
            writer.write(b"HTTP/1.1 404 No\r\n\r\n")
        writer.close()

    async def complete(self, request, reader, writer):
        self.requests.append(request)
        self.times.append(time.monotonic())
        tokens = request["max_tokens"]
        if tokens in FAULTS:
            writer.write(FAULTS[tokens][0])
            if tokens == HANGS:
                await reader.read()
            return
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        if len(self.requests) == self.gather:
            self.gathered.set()
        await self.gathered.wait()
        writer.write(OK + b": a comment\n\n")
        for sent in range(0, tokens, 2):
            data = chunk("length" if sent + 2 >= tokens else None)
            writer.write(data[:9])
            await asyncio.sleep(self.pauses[sent > 0])
            writer.write(data[9:])
        if self.usage:
            usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": 3}
            writer.write(event(choices=[], usage=usage))
        writer.write(b"data: [DONE]\n\n")
        self.open -= 1


OK = b"HTTP/1.1 200 OK\r\n\r\n"
HANGS = 1000
FAULTS = {
    HANGS: (OK + chunk(), "Timeout was reached"),
    1001: (b'HTTP/1.1 429 No\r\n\r\n{"error": {"message": "busy"}}', "HTTP 429: busy"),
    1002: (b"HTTP/1.1 502 No\r\n\r\nbad \xff", "HTTP 502: bad \ufffd"),
    1003: (OK + chunk(), "the stream ended before the completion did"),
    1004: (OK + chunk() + event(error={"message": "died"}), "reports an error: died"),
    1005: (OK + b"data: {\n\n", "an event is not JSON"),
    1006: (OK + b'{"choices": [{"text": "a"}]}', "not a stream"),
    1007: (b"", "Server returned nothing"),
    1008: (OK + b"a" * (2**20 + 1), "more than 1 MiB"),
}


@pytest.fixture
def mock():
    server = Mock()
    thread = threading.Thread(target=server.loop.run_forever)
    thread.start()
    yield server
    server.loop.call_soon_threadsafe(server.loop.stop)
    thread.join()
    server.server.close()
    server.loop.close()


@pytest.fixture
def bench(lockstep, checkpoint, mock):
    def run(*flags, lengths=LENGTHS, url=mock.url, key=None, base_url=None, **options):
        flags = ["--url", url, "--output", "-", *flags]
        if "--dataset-path" not in flags:
            flags += ["--workload", "-"]
        table = "".join(f"{a}\t{b}\n" for a, b in lengths)
        env = {"OPENAI_API_KEY": key, "OPENAI_BASE_URL": base_url}
        options |= {"input": table, "env": env, "errors": "replace"}
        done = lockstep.run("bench", checkpoint("llama"), *flags, **options)
        return json.loads(done.stdout or "null"), done.stderr

    return run


def counts(report):
    return [report[key] for key in ("completed", "failed", "prompt_tokens", "output_tokens")]


def test_a_workload_goes_in_order_and_is_counted_by_the_usage(bench, mock):
    report, table = bench("--max-concurrency", 1)
    assert [(len(r["prompt"]), r["max_tokens"]) for r in mock.requests] == LENGTHS
    for request in mock.requests:
        assert (request["model"], request["temperature"]) == ("mock", 0)
        assert request["ignore_eos"] and request["stream_options"]["include_usage"]
    assert counts(report) == [4, 0, 128, 38]
    assert (mock.most_open, report["cached_tokens"], report["failures"]) == (1, 12, [])
    for key, amount in [("requests", 4), ("output_tokens", 38), ("total_tokens", 166)]:
        assert report[f"{key}_per_second"] == pytest.approx(amount / report["seconds"], rel=1e-4)
    assert "4 requests completed and 0 failed" in table


def test_latencies_are_those_of_the_stream(bench, mock):
    mock.pauses = 0.2, 0.05
    report, _ = bench(lengths=[(1, 6)])
    first, each, gap, whole = (
        report[key]["mean"]
        for key in (
            "time_to_first_token",
            "time_per_output_token",
            "time_between_chunks",
            "request_time",
        )
    )
    assert first >= 0.2 and 0.3 <= whole <= report["seconds"]
    assert whole - first == pytest.approx(5 * each, abs=1e-4) == pytest.approx(2 * gap, abs=1e-4)


def test_quantiles_interpolate(bench, mock):
    mock.pauses = 0, 0.05
    times = bench(lengths=[(1, 1), (1, 10)])[0]["request_time"]
    slowest = times["mean"] + (times["p99"] - times["mean"]) / 0.98
    assert times["median"] == pytest.approx(times["mean"], rel=1e-4)
    assert slowest >= 0.2 and 2 * times["mean"] - slowest > 0


def test_without_usage_chunks_are_counted_and_that_is_said(bench, mock):
    mock.usage = False
    report, log = bench()
    assert counts(report) == [4, 0, 128, 3 + 15 + 1 + 1]
    assert "had no usage" in log


@pytest.mark.parametrize(("flags", "at_once"), [([], 300), (["--max-concurrency", 7], 7)])
def test_concurrency(bench, mock, flags, at_once):
    mock.gather = at_once
    report, _ = bench(*flags, lengths=[(3, 4)] * 300)
    assert (mock.most_open, counts(report)) == (at_once, [300, 0, 900, 1200])


def test_a_rate_spreads_the_requests(bench):
    report, _ = bench("--request-rate", 200, lengths=[(1, 1)] * 100)
    assert report["seconds"] > 0.3  # 0.5 s, with a standard deviation of 0.05


def test_the_seed_fixes_the_prompts(bench, mock):
    for seed in (0, 0, 1):
        bench("--seed", seed, "--num-prompts", 1)
    first, again, other = (request["prompt"] for request in mock.requests)
    assert first == again != other
    assert max(first + other) < 4500


def test_failures_are_counted_and_named(bench):
    lengths = [(5, 5), *((1, tokens) for tokens in FAULTS)]
    report, log = bench("--request-timeout", 3, lengths=lengths, status=1)
    assert counts(report) == [1, len(FAULTS), 5, 5]
    for line, (failure, (_, cause)) in enumerate(
        zip(report["failures"], FAULTS.values(), strict=True), 2
    ):
        assert failure["line"] == line and cause in failure["error"]
    assert "line 3: HTTP 429: busy" in log


def test_the_key_comes_from_the_flag_or_the_environment(bench, mock):
    mock.key = KEY
    assert "--api-key (HTTP 401: Unauthorized)" in bench(status=1)[1]
    assert "line break" in bench(key=f"{KEY}\r\nX: y", status=1)[1]
    assert mock.requests == []
    assert bench(key=KEY)[0]["completed"] == 4
    assert bench("--api-key", KEY, key="wrong")[0]["completed"] == 4


def test_the_environments_key_goes_only_where_it_is_meant(bench, mock):
    """The mock refuses a request without the key. 0.0.0.0 leads to it, but is not loopback."""
    mock.key = KEY
    elsewhere = mock.url.replace("127.0.0.1", "0.0.0.0")
    for url, base_url in [
        (elsewhere, None),
        (elsewhere.replace("//", "//localhost@"), None),
        (elsewhere, mock.url),
        (elsewhere, elsewhere.replace("http", "https")),
        (elsewhere, "http://0.0.0.0/v1"),
    ]:
        assert "needs a valid --api-key" in bench(url=url, key=KEY, base_url=base_url, status=1)[1]
    bench(url=elsewhere, key=KEY, base_url=f"{elsewhere}/v1")
    bench("--api-key", KEY, url=elsewhere)
    bench(url=mock.url.replace("127.0.0.1", "localhost"), key=KEY)


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/completions"])
def test_urls_as_people_give_them(bench, mock, ending):
    report, _ = bench("--served-model-name", 'a"b', url=mock.url + ending)
    assert report["model"] == mock.requests[0]["model"] == 'a"b'


def test_wrong_urls(bench, mock):
    assert "must start with http" in bench(url=mock.url.removeprefix("http://"), status=1)[1]
    assert "lists no model (HTTP 404" in bench(url=f"{mock.url}/x", status=1)[1]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"no answer from {url}" in bench(url=url, status=1)[1]


def conversation(*turns):
    return {"conversations": [{"from": "human", "value": text} for text in turns]}


KEPT = [('Say "hi"\nin 日本語', "Here it is: こんにちは"), ("Another question", "Another answer")]
SHAREGPT = [
    conversation("One turn only"),
    conversation(*KEPT[0], "a third turn"),
    conversation("a", "The prompt is too short"),
    conversation("long " * 1025, "The prompt is too long"),
    conversation("The sum is too long", "long " * 2048),
    {
        "conversations": [{"from": "system", "value": "Be brief and kind"}]
        + conversation(*KEPT[1])["conversations"]
    },
    conversation("Past the number", "that was asked for"),
]


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + json.dumps(SHAREGPT, indent=2), "\n".join(map(json.dumps, SHAREGPT))],
    ids=["array", "lines"],
)
def test_sharegpt(bench, mock, checkpoint, tmp_path, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint("llama") / "tokenizer.json"))
    (tmp_path / "s.json").write_text(text, "utf-8")
    bench("--dataset-path", tmp_path / "s.json", "--num-prompts", 2, "--max-concurrency", 1)
    assert [(r["prompt"], r["max_tokens"], "ignore_eos" in r) for r in mock.requests] == [
        (prompt, len(tokenizer.encode(reply, add_special_tokens=False)), False)
        for prompt, reply in KEPT
    ]


def test_another_tokenizer_can_count_the_tokens(bench, mock, tmp_path):
    checkpoints.write_tokenizer(tmp_path, 258)  # a token for each byte
    reply = " a reply of some letters"
    (tmp_path / "s.json").write_text(json.dumps([conversation("A question?", reply)]))
    bench("--dataset-path", tmp_path / "s.json", "--tokenizer", tmp_path)
    assert [request["max_tokens"] for request in mock.requests] == [len(reply)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "no conversation has"),
        ('[{"prompt": "a"}]', 'entry 1 has no "conversations"'),
        ('[{"conversations": []}, {"conv', "conversation 2 is not JSON"),
        ('[{"conversations": [{"content": "a"}]}]', "turn 1 of conversation 1 has no text"),
        ("3\t4\n", "goes in --workload"),
    ],
)
def test_bad_datasets(bench, tmp_path, text, cause):
    (tmp_path / "s.json").write_text(text)
    assert cause in bench("--dataset-path", tmp_path / "s.json", status=1)[1]


def test_a_prefix_goes_before_each_prompt_and_follows_the_seed(bench, mock):
    def prompts(*flags):
        mock.requests.clear()
        bench("--max-concurrency", 1, *flags)
        return [request["prompt"] for request in mock.requests]

    own, whole = prompts(), prompts("--random-prefix-len", 9)
    prefix = whole[0][:9]
    assert whole == [prefix + prompt for prompt in own]
    assert prefix not in [prompt[:9] for prompt in own]
    assert prompts("--random-prefix-len", 9, "--seed", 1)[0][:9] != prefix


def test_extra_fields_reach_the_server_and_choices_have_no_gaps(bench, mock):
    extra = {"n": 2, "temperature": 0.7, "stop": ['"é']}
    report, _ = bench("--extra-body", json.dumps(extra))
    assert [request | extra == request for request in mock.requests] == [True] * 4
    assert all(request["stream"] and request["ignore_eos"] for request in mock.requests)
    assert report["chunks"] == sum((tokens + 1) // 2 for _, tokens in LENGTHS)
    assert report["time_between_chunks"] is report["time_per_output_token"] is None


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--extra-body={n: 2}", "must be a JSON object"),
        ("--extra-body=[]", "must be a JSON object"),
        ('--extra-body={"max_tokens": 2}', "cannot set max_tokens"),
        ("--random-prefix-len=100000000", "adds more than 268435456 tokens to 4 requests"),
    ],
)
def test_what_cannot_be_sent_is_refused(bench, mock, flag, message):
    assert message in bench(flag, status=1)[1]
    assert not mock.requests
