"""Requests that are refused: each gets OpenAI's shape, the right status and its field."""

import json

import openai
import pytest
from api_server import CHAT, COMPLETIONS, HELLO, NAME, Reply, encode

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}

# The first field is the one at fault.
ON_BOTH_ROUTES = {
    "a penalty that would overflow": ({"repetition_penalty": 1e-40}, "from 1e-06 to 1e+06"),
    "text for a number": ({"temperature": "hot"}, 'must be a number, not "hot"'),
    "negative temperature": ({"temperature": -1}, "at least 0"),
    "top_p above 1": ({"top_p": 1.01}, "from 0 to 1"),
    "top_p below 0": ({"top_p": -0.01}, "from 0 to 1"),
    "negative budget": ({"max_tokens": -1}, "must be an integer"),
    "fraction of a token": ({"max_completion_tokens": 1.5}, "must be an integer"),
    "min_tokens past max_tokens": ({"min_tokens": 9, "max_tokens": 8}, "must not exceed"),
    "no choices": ({"n": 0}, "n must be an integer from 1 to 128"),
    "too many choices": ({"n": 129}, "limit of 128 (--max-n)"),
    "empty stop string": ({"stop": [""]}, "is empty"),
    "too many stop strings": ({"stop": ["a"] * 65}, "limit is 64"),
    "stop strings copied too often": ({"stop": ["a" * 4096] * 64, "n": 128}, "--max-body-bytes"),
    "negative stop token": ({"stop_token_ids": [-1]}, "from 0 to 2099"),
    "stop token past the end": ({"stop_token_ids": [2100]}, "from 0 to 2099"),
    "bias past the end": ({"logit_bias": {"2100": 1}}, "from 0 to 2099"),
    "negative bias token": ({"logit_bias": {"-1": 1}}, "from 0 to 2099"),
    "text for a seed": ({"seed": "7"}, "64-bit integer"),
    "too many seeds": ({"seed": [1, 2]}, "one for each prompt"),
    "too many prompt scores": ({"prompt_logprobs": 21}, "from 0 to 20"),
    "number for a switch": ({"stream": 1}, "true or false"),
    "misspelt stream option": ({"stream_options": {"include_usge": True}}, "mean include_usage"),
    "a switch for a count": ({"prompt_logprobs": True}, "from 0 to 20, not true"),
    "no tokens kept": ({"truncate_prompt_tokens": 0}, "from 1 to"),
    "no such side": ({"truncation_side": "middle"}, '"left" or "right"'),
    "bad stream option": ({"stream_options": {"include_usage": 1}}, "include_usage must be"),
    "misspelt field": ({"temprature": 0}, "'temprature': did you mean temperature?"),
    "two letters swapped": ({"sotp": "a"}, "did you mean stop?"),
    "camel case": ({"topP": 1}, "did you mean top_p?"),
    "a misspelt field that would be refused": ({"tool": [TOOL]}, "did you mean tools?"),
    "another library's name": ({"stop_sequences": ["a"]}, "use stop"),
    "an SDK's argument": ({"extra_body": {"top_k": 1}}, "put its members beside"),
    "a field of vLLM's": ({"return_token_offsets": True}, "not supported"),
    "a field of OpenAI's": ({"moderation": {"model": "m"}}, "not supported"),
    "number for a model": ({"model": 4}, "must be a string"),
    "tools": ({"tools": [TOOL]}, "chat"),
    "forced tool": ({"tool_choice": "required"}, "tool_choice"),
    "guided decoding": ({"guided_regex": "a+"}, "not supported"),
    "best_of": ({"best_of": 2}, "not supported"),
    "suffix": ({"suffix": "end"}, "not supported"),
    "template in the request": ({"chat_template": "{{ 1 }}"}, "not supported"),
}
OF_COMPLETIONS = {
    "no prompt": ({"prompt": None}, "prompt is missing"),
    "no tokens": ({"prompt": "", "add_special_tokens": False}, "prompt is empty"),
    "empty list": ({"prompt": []}, "prompt is empty"),
    "empty prompt in a list": ({"prompt": [[1], []]}, "prompt[1]: prompt is empty"),
    "negative token": ({"prompt": [-1]}, "from 0 to 2099"),
    "token past the end": ({"prompt": [2100]}, "from 0 to 2099"),
    "token past 32 bits": ({"prompt": [2**32]}, "a token id"),
    "number for a prompt": ({"prompt": 5}, "a string or a list"),
    "too many prompts": ({"prompt": ["a"] * 2049}, "limit of 2048 (--max-prompts)"),
    "too many choices in all": ({"n": 128, "prompt": ["a"] * 513}, "limit of 65536"),
    "too large an echo": (
        {"echo": True, "prompt": [1] * 16000, "logprobs": 20, "n": 128},
        "--max-unsent-bytes",
    ),
    "too many alternatives": ({"logprobs": 21}, "from 0 to 20"),
    "a chat's logprobs": ({"logprobs": True}, "must be an integer"),
    "messages": ({"messages": HELLO}, "belongs to /v1/chat/completions"),
}
OF_CHATS = {
    "no messages": ({"messages": None}, "messages is missing"),
    "empty chat": ({"messages": []}, "at least one message"),
    "no role": ({"messages": [{"content": "a"}]}, "messages[0]: a message must be"),
    "number for content": ({"messages": [{"role": "user", "content": 1}]}, "content must be"),
    "image": (
        {"messages": [*HELLO, {"role": "user", "content": [IMAGE]}]},
        "messages[1]: content[0] has the type 'image_url'",
    ),
    "images beside the text": ({"messages": [HELLO[0] | {"images": ["AA=="]}]}, "not supported"),
    "part without text": (
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        "content[0] must be a part",
    ),
    "a completion's logprobs": ({"logprobs": 2}, "true or false"),
    "alternatives alone": ({"top_logprobs": 2}, "needs logprobs"),
    "too many alternatives": ({"top_logprobs": 21, "logprobs": True}, "from 0 to 20"),
    "list for variables": ({"chat_template_kwargs": [1]}, "must be an object"),
    "continuing and starting": ({"continue_final_message": True}, "add_generation_prompt"),
    "prompt": ({"prompt": "a"}, "belongs to /v1/completions"),
}
OF_TOKENS = {
    "no text": ("/tokenize", {"prompt": None}, "prompt is missing"),
    "ids for text": ("/tokenize", {"prompt": [1]}, "must be a string"),
    "text and a chat": ("/tokenize", {"prompt": "a", "messages": HELLO}, "not both"),
    "no ids": ("/detokenize", {"tokens": None}, "tokens is missing"),
    "misspelt switch": ("/detokenize", {"skip_special_token": True}, "unknown field"),
    "negative id": ("/detokenize", {"tokens": [-1]}, "from 0 to 2099"),
    "id past the end": ("/detokenize", {"tokens": [2100]}, "from 0 to 2099"),
}
REFUSALS = {
    **{f"completion, {k}": (COMPLETIONS, *v) for k, v in (ON_BOTH_ROUTES | OF_COMPLETIONS).items()},
    **{f"chat, {k}": (CHAT, *v) for k, v in (ON_BOTH_ROUTES | OF_CHATS).items()},
    **OF_TOKENS,
}
VALID = {COMPLETIONS: {"prompt": "a", "max_tokens": 1}, CHAT: {"messages": HELLO, "max_tokens": 1}}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_its_field_and_the_connection_goes_on(server, case):
    path, fields, message = REFUSALS[case]
    with server.send(encode(path, VALID.get(path, {}) | fields)) as connection:
        error = Reply(connection).error(400)
        connection.sendall(encode(COMPLETIONS, VALID[COMPLETIONS]))
        assert Reply(connection).json()["usage"]["completion_tokens"] == 1
    assert message in error["message"]
    assert (error["param"], error["type"]) == (next(iter(fields)), "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_the_client_raises_for_a_request_past_the_context(client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=NAME, messages=HELLO, max_tokens=16380, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    # LiteLLM looks for these words.
    assert "This model's maximum context length is 16384 tokens" in refusal.value.message


@pytest.mark.parametrize("length", [16384, 16385], ids=["no room for output", "too long"])
def test_a_prompt_past_the_context(server, length):
    error = server.post(COMPLETIONS, {"prompt": [1] * length}).error(400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    assert error["message"].startswith("This model's maximum context length is 16384 tokens")


def test_a_field_that_is_a_word_of_the_message_is_not_blamed(server):
    request = {"stop": [""], "prompt": "a", "empty": 1, "string": 1}
    assert server.post(COMPLETIONS, request).error(400)["param"] == "stop"


def test_unknown_fields_have_a_limit(server):
    many = {f"extra_{i}": 1 for i in range(65)}
    assert "limit of 64" in server.post(COMPLETIONS, many).error(400)["message"]


LOGGED = {
    "a route": (
        '/v1/embeddings"%0A?key=hidden',
        {},
        404,
        'method="POST" path="/v1/embeddings\\"%0A"',
    ),
    "a field": (COMPLETIONS, {"prompt": "a", "top_p": "hidden"}, 400, 'field="top_p"'),
    "a forged line": (COMPLETIONS, {"top\np": 1}, 400, 'field="top\\np"'),
    "a code": (
        CHAT,
        {"messages": HELLO, "max_tokens": 16384},
        400,
        'field="messages" code="context_length_exceeded"',
    ),
    "bad JSON": (COMPLETIONS, b"hidden", 400, 'field="the body"'),
}


@pytest.mark.parametrize("case", LOGGED)
def test_the_log_says_why_without_the_users_text(server, case):
    path, body, status, words = LOGGED[case]
    request_id = server.post(path, body).headers["X-Request-Id"]
    line = server.await_log(f".*{request_id}.*\n")[0]
    assert f" {status} " in line and words in line and "hidden" not in line


def test_a_batch_line_is_told_the_true_range(lockstep, model):
    done = lockstep.run(
        "generate", model, "--input", "-", input='{"prompt": "a", "logprobs": true}\n', status=1
    )
    assert "logprobs must be an integer from 0 to 20, not true" in done.stdout


def test_only_a_refusal_for_length_has_its_code(server):
    error = server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 16384, "top_p": 2}).error(400)
    assert (error["param"], error["code"]) == ("top_p", None)


BODIES = {
    "empty": (b"", "the body is empty"),
    "cut short": (b'{"prompt": "a', "invalid JSON at line 1"),
    "a list": (b"[]", "must be a JSON object"),
    "a form": (b"prompt=a", "invalid JSON"),
    "not UTF-8": (b'{"prompt": "\xff"}', "invalid JSON"),
    "half a surrogate pair": (b'{"prompt": "\\ud800"}', "invalid JSON"),
    "NaN": (b'{"prompt": "a", "top_p": NaN}', "invalid JSON"),
    "a field twice": (b'{"prompt": "a", "prompt": "b"}', "duplicate"),
    "a seed past 64 bits": (b'{"seed": 18446744073709551616}', "a seed, like any integer"),
    "one level too deep": (b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", "--max-json-depth"),
    "far too deep": (b"[" * 1000000, "--max-json-depth"),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_body_that_is_no_request(server, case):
    body, message = BODIES[case]
    assert message in server.post(COMPLETIONS, body).error(400)["message"]


def test_a_body_at_the_limit_of_depth_with_a_byte_order_mark(server):
    body = {"prompt": '\\"' + "[" * 100, "metadata": json.loads("[" * 63 + "]" * 63)}
    assert server.post(COMPLETIONS, json.dumps(body).encode("utf-8-sig")).status == 200


def test_a_wrong_route_or_method(server):
    assert "/v1" in server.post("/chat/completions", {}).error(404)["message"]
    reply = server.get(COMPLETIONS)
    assert "POST" in reply.error(405)["message"] and reply.headers["Allow"] == "POST"
    assert server.post("/health", {}).headers["Allow"] == "GET, HEAD"
