"""`generate --input` on OpenAI's batch format: each body is what the server would reply."""

import json

import pytest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "plain": (COMPLETIONS, {"prompt": "one", "seed": 1}),
    "prompts": (
        COMPLETIONS,
        {"prompt": ["a", "bc"], "n": 2, "seed": 2, "logprobs": 2, "echo": True},
    ),
    "chat": (CHAT, {"messages": MESSAGES, "seed": 3, "max_completion_tokens": 5, "n": 2}),
    "refused": (CHAT, {"messages": MESSAGES, "top_p": 7}),
    "scores": (CHAT, {"messages": MESSAGES, "seed": 4, "max_tokens": 3, "logprobs": True}),
}


def line(custom_id, url, body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


LINES = [line(name, *call) for name, call in BODIES.items()]


def lasting(body):
    """Without what differs from one reply to the next."""
    body = {name: value for name, value in body.items() if name not in ("id", "created")}
    body.get("usage", {}).pop("prompt_tokens_details", None)
    return body


@pytest.fixture
def run(lockstep, model, tmp_path):
    """run(lines, flags...) gives the log. The results are in run.output."""

    def run(lines, *flags, status=1):
        text = "".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines)
        files = ["--input", "-", "--output", run.output]
        return lockstep.run("generate", model, *files, *flags, input=text, status=status).stderr

    run.output = tmp_path / "out.jsonl"
    run.results = lambda: [json.loads(x) for x in run.output.read_bytes().splitlines()]
    return run


def test_each_body_is_the_servers_reply(run, server):
    assert "1 of 5 requests failed" in run(LINES)
    results = run.results()
    assert [result["custom_id"] for result in results] == list(BODIES)
    assert len({result["id"] for result in results}) == len(BODIES)
    for result, (url, body) in zip(results, BODIES.values(), strict=True):
        response, reply = result["response"], server.post(url, body)
        assert set(result) == {"id", "custom_id", "response", "error"}
        assert set(response) == {"status_code", "request_id", "body"}
        assert response["status_code"] == reply.status
        if reply.status == 200:
            expected = reply.json() | {"model": response["body"]["model"]}
            assert result["error"] is None and lasting(response["body"]) == lasting(expected)
        else:
            expected = reply.error(400)
            expected["message"] = f"line 4: {expected['message']}"
            assert response["body"] == {"error": expected}
            assert result["error"]["message"] == expected["message"]


BAD_LINES = [
    ('{"custom_id": "cut", "bo', None, "invalid JSON"),
    ({"url": CHAT, "body": {"messages": MESSAGES}}, None, "needs custom_id"),
    ({"custom_id": "a", "url": CHAT}, "a", "needs custom_id, url and body"),
    (line("b", "/v1/embeddings", {"input": "a"}), "b", "url must be"),
    (LINES[0] | {"method": "GET"}, "plain", "method must be POST"),
    (line("c", CHAT, "{}"), "c", "body must be a JSON object"),
    (line("d", CHAT, {"messages": MESSAGES, "stream": True}), "d", "cannot stream"),
    (line("e", COMPLETIONS, {"prompt": "a", "n": 2000}), "e", "limit of 1024"),
    ('{"custom_id": "f", "body": {}, "body": {}}', "f", "duplicate"),
    ("not JSON", None, "invalid JSON"),
]


def test_a_bad_line_is_answered_in_the_same_format(run):
    run([bad for bad, _, _ in BAD_LINES] + LINES[:1])
    *errors, last = run.results()
    assert last["response"]["status_code"] == 200
    for result, (_, custom_id, cause) in zip(errors, BAD_LINES, strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, 400)
        assert cause in result["error"]["message"] and "--max" not in result["error"]["message"]


def test_flags_are_the_defaults_of_a_body(run):
    bodies = [{}, {"max_completion_tokens": 3, "logprobs": False}]
    lines = [line(str(i), CHAT, {"messages": MESSAGES} | body) for i, body in enumerate(bodies)]
    run(lines, "--max-tokens", 2, "--ignore-eos", "--logprobs", 4, status=0)
    first, second = (result["response"]["body"] for result in run.results())
    assert [len(x["top_logprobs"]) for x in first["choices"][0]["logprobs"]["content"]] == [4, 4]
    assert (second["usage"]["completion_tokens"], second["choices"][0]["logprobs"]) == (3, None)


def test_it_is_resumed_with_its_date(run):
    dated = ["--chat-template", "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}"]
    run(LINES, *dated, "--chat-template-date", "2024-02-29")
    whole, lines = run.results(), run.output.read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[:4])
    run.output.write_bytes(kept + lines[4][:100])

    edited = [line("plain", COMPLETIONS, {"prompt": "uno", "seed": 1}), *LINES[1:]]
    assert "its body, or a flag" in run(edited, *dated, "--resume")
    assert "its body, or a flag" in run(LINES, *dated, "--resume", "--top-k", 1)
    assert "OpenAI's format" in run([{"id": "plain", "prompt": "one"}], *dated, "--resume")
    assert "line 1 has the fingerprint" in run(LINES, "--resume")
    assert run.output.read_bytes() == kept + lines[4][:100]

    respelt = [line("plain", COMPLETIONS, {"seed": 1.0, "n": None, "prompt": "one"}), *LINES[1:]]
    assert "had the results of 4 of the 5" in run(respelt, *dated, "--resume")
    assert run.output.read_bytes().startswith(kept)
    last = run.results()[4]["response"]["body"]
    assert last["chat_template_date"] == "2024-02-29"
    assert lasting(last) == lasting(whole[4]["response"]["body"])

    corrected = [*LINES[:3], line("refused", CHAT, BODIES["chat"][1]), LINES[4]]
    run(corrected, *dated, "--resume", status=0)
    assert [result["response"]["status_code"] for result in run.results()] == [200] * 5
