"""The tools that agent_model.py knows, in each API's form, and ways to read these APIs' replies."""

from typing import Literal

import anthropic
import pydantic
from api_server import CHAT, NAME, TIMEOUT, strict_json

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK = "What is the weather in Oslo?"
ASK_BOTH = "What is the weather in Lima, and when is it?"
THOUGHT = r"Let me \w+ \w+\."

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [
    {"name": "get_weather", "description": "Looks at the sky.", "parameters": CITY},
    {"name": "get_time", "description": "Reads a clock.", "parameters": {"type": "object"}},
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function"} | function for function in FUNCTIONS]
ANTHROPIC_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in FUNCTIONS
]


class Forecast(pydantic.BaseModel):
    city: str
    sky: Literal["sunny", "rainy", "snowy"]
    degrees: int


def say(role, content):
    return {"role": role, "content": content}


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def chat_call_id(server, messages, **fields):
    """It derives from the seed and every token of the prompt, so it tells prompts apart."""
    body = {"messages": messages, "tools": CHAT_TOOLS, "seed": 1} | fields
    return server.post(CHAT, body).json()["choices"][0]["message"]["tool_calls"][0]["id"]


def openai_client(server, key="none"):
    """Checks each reply and event against the SDK's types."""
    return server.client(key, _strict_response_validation=True)


def anthropic_client(server, **credentials):
    return anthropic.Anthropic(
        base_url=server.url,
        **credentials or {"api_key": "none"},
        max_retries=0,
        timeout=TIMEOUT,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def named_events(reply):
    assert reply.status == 200, reply.body
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    *events, rest = reply.body.split(b"\n\n")
    assert rest == b""
    parsed = []
    for event in events:
        name, data = event.split(b"\n")
        parsed.append(strict_json(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {parsed[-1]['type']}"
    return parsed


def stages(events):
    """Their types, with each run of one type as one."""
    types = [event["type"] for event in events]
    return [kind for i, kind in enumerate(types) if i == 0 or kind != types[i - 1]]


def error_message(reply, path, status):
    """Checks that the error has the shape of the path's API."""
    if not path.startswith(MESSAGES):
        return reply.error(status)["message"]
    assert reply.status == status, reply.body
    body = strict_json(reply.body)
    assert (body["type"], body["request_id"]) == ("error", reply.headers["Request-Id"])
    assert list(body["error"]) == ["type", "message"]
    return body["error"]["message"]


def hello(path, text="Hi", **fields):
    if path.startswith(RESPONSES):
        return {"model": NAME, "input": text} | fields
    return {"model": NAME, "messages": [say("user", text)]} | fields
