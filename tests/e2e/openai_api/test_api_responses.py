"""/v1/responses, through OpenAI's SDK."""

import json
import re

import pytest
from agent_api import (
    ASK,
    ASK_BOTH,
    CHAT_TOOLS,
    CITY,
    RESPONSES,
    RESPONSES_TOOLS,
    THOUGHT,
    Forecast,
    chat_call,
    chat_call_id,
    chat_result,
    hello,
    named_events,
    openai_client,
    say,
    stages,
)
from api_server import CHAT, NAME

SEEDED = {"model": NAME, "extra_body": {"seed": 1}}


@pytest.fixture(scope="module")
def responses(agent):
    with openai_client(agent) as client:
        yield client.responses


def test_a_reply_is_the_chats(agent, responses):
    reply = responses.create(**SEEDED, instructions="Be kind.", input="Hi", metadata={"a": "b"})
    messages = [say("system", "Be kind."), say("user", "Hi")]
    chat = agent.post(CHAT, {"messages": messages, "seed": 1}).json()
    thought, _ = reply.output
    message, usage = chat["choices"][0]["message"], chat["usage"]
    assert re.fullmatch(THOUGHT, thought.content[0].text.strip())
    assert (thought.content[0].text, reply.output_text) == (
        message["reasoning"],
        message["content"],
    )
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.total_tokens) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
        usage["total_tokens"],
    )
    reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"]
    assert reply.usage.output_tokens_details.reasoning_tokens == reasoning_tokens > 0
    assert (reply.seed, reply.system_fingerprint) == (1, chat["system_fingerprint"])
    assert (reply.status, reply.instructions, reply.metadata) == (
        "completed",
        "Be kind.",
        {"a": "b"},
    )
    assert reply.id == f"resp_{reply._request_id}" and reply.store is False


def test_a_tool_call_and_its_follow_up(responses):
    items = [say("user", ASK)]
    first = responses.create(model=NAME, input=items, tools=RESPONSES_TOOLS)
    call = first.output[-1]
    assert (call.type, call.name, call.arguments) == (
        "function_call",
        "get_weather",
        '{"city": "Oslo"}',
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "snowy"}
    second = responses.create(
        model=NAME, input=[*items, *first.output, result], tools=RESPONSES_TOOLS
    )
    assert second.output_text == "It is snowy in Oslo."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_a_typed_output(responses):
    reply = responses.parse(model=NAME, input="It is rainy in Lima.", text_format=Forecast)
    assert (reply.output_parsed.city, reply.output_parsed.sky) == ("Lima", "rainy")


ITEM = ["output_item.added", "{}.delta", "{}.done", "output_item.done"]
WITH_PART = [ITEM[0], "content_part.added", *ITEM[1:3], "content_part.done", ITEM[3]]
THINKING = [stage.format("reasoning_text") for stage in WITH_PART]
TEXT = [stage.format("output_text") for stage in WITH_PART]
CALL = [stage.format("function_call_arguments") for stage in ITEM]
STREAMS = {
    "text": ({"input": "Hi"}, [*THINKING, *TEXT, "completed"]),
    "two calls": (
        {"input": ASK_BOTH, "tools": RESPONSES_TOOLS},
        [*THINKING, *CALL, *CALL, "completed"],
    ),
    "a required call": (
        {"input": ASK, "tools": RESPONSES_TOOLS, "tool_choice": "required"},
        [*THINKING, *CALL, "completed"],
    ),
    "no reasoning": ({"input": "Hi", "reasoning": {"effort": "none"}}, [*TEXT, "completed"]),
    "cut short": ({"input": "Hi", "max_output_tokens": 3}, [*THINKING, "incomplete"]),
    "nothing": ({"input": "Hi", "max_output_tokens": 0}, ["incomplete"]),
}


@pytest.mark.parametrize("case", STREAMS)
def test_a_stream_joins_to_the_plain_reply(agent, responses, case):
    fields, expected = STREAMS[case]
    plain = agent.post(RESPONSES, fields | {"seed": 1}).json()
    events = named_events(agent.post(RESPONSES, fields | {"seed": 1, "stream": True}))
    assert stages(events) == [f"response.{s}" for s in ["created", "in_progress", *expected]]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] == plain["output"]
    for item in done:
        pieces = [event.get("delta", "") for event in events if event.get("item_id") == item["id"]]
        assert "".join(pieces) == (item.get("arguments") or item["content"][0]["text"])
    with responses.stream(**SEEDED, **fields) as stream:
        assert list(stream)[-1].type == events[-1]["type"]


def test_a_reply_that_is_cut_says_so(responses):
    reply = responses.create(model=NAME, input="Hi", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output[-1].status == "incomplete"


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def function_call(call_id, name, arguments, **more):
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": name,
        "arguments": arguments,
    } | more


# What comes before the question, as items and as messages.
HISTORIES = {
    "parts": (
        [say("user", parts("input_text", "a", "b")), say("assistant", parts("output_text", "c"))],
        [say("user", "a\nb"), say("assistant", "c")],
    ),
    "system text in a row": (
        [say("developer", "a"), say("system", parts("input_text", "b")), say("user", "c")],
        [say("system", "a\nb"), say("user", "c")],
    ),
    "a late developer": (
        [say("user", "a"), say("developer", "b")],
        [say("user", "a"), say("system", "b")],
    ),
    "two replies": (
        [
            say("assistant", "a"),
            {"type": "reasoning", "summary": parts("summary_text", "b"), "content": None},
            say("assistant", [{"type": "refusal", "refusal": "c"}]),
        ],
        [say("assistant", "a"), say("assistant", "c") | {"reasoning": "b"}],
    ),
    "one reply with calls": (
        [
            {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "a")},
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
            say("assistant", "b\0") | {"type": "message", "id": "msg_1", "phase": "commentary"},
            function_call("1", "f", '{"x": 1}', namespace="box"),
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+x\n"},
            {"type": "function_call_output", "call_id": "1", "output": parts("input_text", "c")},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "d"},
        ],
        [
            say("assistant", "b\0")
            | {
                "reasoning": "a",
                "tool_calls": [
                    chat_call("1", "box__f", '{"x": 1}'),
                    chat_call("2", "patch", '{"input": "+x\\n"}'),
                ],
            },
            chat_result("1", "c"),
            chat_result("2", "d"),
        ],
    ),
}


@pytest.mark.parametrize("case", HISTORIES)
def test_items_give_the_prompt_of_their_messages(agent, case):
    items, messages = ([*history, say("user", ASK)] for history in HISTORIES[case])
    body = {"input": items, "tools": RESPONSES_TOOLS, "seed": 1}
    reply = agent.post(RESPONSES, body).json()
    assert reply["output"][-1]["call_id"] == chat_call_id(agent, messages)
    count = agent.post(f"{RESPONSES}/input_tokens", body).json()
    assert count["input_tokens"] == reply["usage"]["input_tokens"]


def custom_tool(name, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": name, "format": grammar}


def test_what_codex_sends(agent):
    patch = custom_tool("patch", "lark", 'start: "a"')
    body = {
        "model": NAME,
        "instructions": "Write code.",
        "input": [
            say("developer", parts("input_text", "Ask first.")) | {"type": "message"},
            say("user", parts("input_text", ASK)) | {"type": "message"},
        ],
        "tools": [RESPONSES_TOOLS[0] | {"strict": False}, {"type": "web_search"}, patch],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": "1"},
        "text": {"verbosity": "low"},
        "service_tier": "priority",
    }
    reply = named_events(agent.post(RESPONSES, body))[-1]["response"]
    assert reply["output"][-1]["name"] == "get_weather"
    assert [tool["type"] for tool in reply["tools"]] == ["function", "custom"]
    assert "client_metadata" not in agent.log()


def test_a_call_names_its_namespace(responses):
    space = {"type": "namespace", "name": "sky", "description": "", "tools": RESPONSES_TOOLS[:1]}
    reply = responses.create(model=NAME, input=ASK, tools=[space], tool_choice="required")
    call = reply.output[-1]
    assert (call.namespace, call.name) == ("sky", "get_weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}


def test_a_custom_tool_gets_plain_text(responses):
    tool = {"type": "custom", "name": "note"}
    events = list(
        responses.create(model=NAME, input=ASK, tools=[tool], tool_choice=tool, stream=True)
    )
    delta, done, item, _ = events[-4:]
    assert (item.item.type, item.item.name) == ("custom_tool_call", "note")
    assert delta.delta == done.input == item.item.input == "Oslo"


@pytest.mark.parametrize("regex", [r"[0-9]{3}|x{2}", r'^"[a-c]\n\\$'])
def test_a_custom_tool_is_held_to_its_regex(responses, regex):
    tool = custom_tool("get_weather", "regex", regex)
    call = responses.create(model=NAME, input=ASK, tools=[tool]).output[-1]
    assert re.fullmatch(regex, call.input)


def test_the_choice_of_tools(agent):
    def output(choice):
        body = {"input": ASK, "tools": RESPONSES_TOOLS, "tool_choice": choice, "seed": 1}
        return agent.post(RESPONSES, body).json()["output"]

    weather = {"type": "function", "name": "get_weather"}
    assert output({"type": "function", "name": "get_time"})[-1]["name"] == "get_time"
    assert all(item["type"] != "function_call" for item in output("none"))
    allowed = output({"type": "allowed_tools", "mode": "auto", "tools": [weather]})
    assert allowed[-1]["call_id"] == chat_call_id(agent, [say("user", ASK)], tools=CHAT_TOOLS[:1])


IMAGE = {"type": "input_image", "image_url": "data:,"}
REFUSALS = [
    ({"previous_response_id": "resp_1"}, "send the whole conversation"),
    ({"conversation": {"id": "conv_1"}}, "send the whole conversation"),
    ({"background": True}, "stores no responses"),
    ({"messages": [say("user", "Hi")]}, "go in input"),
    ({"input": None}, "input is missing"),
    ({"input": 3}, "input must be a string or a list of items"),
    ({"input": []}, "input must be a list of at least one"),
    ({"input": ["Hi"]}, "input[0]: it must be an object"),
    ({"input": [{"id": "msg_1"}]}, "input[0]: this server stores no items"),
    ({"input": [{"type": "mcp_call"}]}, "input[0]: the type 'mcp_call'"),
    ({"input": [say("User", "Hi")]}, "input[0]: role must be"),
    ({"input": [{"role": "user"}]}, "input[0]: content must be"),
    ({"input": [say("user", [IMAGE])]}, "input[0]: content[0]: the type 'input_image'"),
    ({"input": [say("system", "a"), say("system", "b"), function_call("1", "f", "{")]}, "input[2]"),
    ({"instructions": ["a"]}, "instructions must be a string"),
    ({"instuctions": "a"}, "did you mean instructions?"),
    ({"max_output_tokens": -1}, "max_output_tokens must be"),
    ({"tools": CHAT_TOOLS}, "tools[0]: a tool has its name and parameters beside its type"),
    ({"tools": [{"type": "funtion", "name": "f"}]}, "tools[0]: the type 'funtion'"),
    ({"tools": [RESPONSES_TOOLS[1], RESPONSES_TOOLS[0] | {"parameters": 3}]}, "tools[1]"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]: the type 'web_search'"),
    ({"tools": [custom_tool("f", "lark", 'start: "a"')]}, "format: only the syntax regex"),
    ({"tools": [custom_tool("f", "regex", None)]}, "format: definition is missing"),
    ({"tools": [custom_tool("f", "regex", "[a")]}, "regex parse error"),
    ({"extra_body": {"seed": 1}}, "put its members beside"),
    ({"tools": [{"type": "custom", "name": "f"}] * 5000}, "more tools than the limit"),
    ({"tools": [{"type": "namespace", "name": "n" * 65, "tools": RESPONSES_TOOLS}]}, "64 bytes"),
    (
        {
            "tools": [*RESPONSES_TOOLS, {"type": "function", "name": "f", "strict": 3}],
            "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]},
        },
        "tools[2]: strict must be",
    ),
    ({"tool_choice": {"type": "web_search"}}, "tool_choice: the type 'web_search'"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "there is no tool 'f'"),
    ({"reasoning": {"efort": "low"}}, "did you mean effort?"),
    ({"reasoning": {"effort": 3}}, "reasoning.effort must be"),
    ({"text": {"format": {"type": "json_schema", "schema": CITY | {"not": {}}}}}, "text.format"),
    ({"truncation": "left"}, "truncation must be"),
    ({"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
]


@pytest.mark.parametrize(("fields", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_a_refusal_speaks_of_the_clients_own_field(agent, fields, message):
    error = agent.post(RESPONSES, hello(RESPONSES) | fields).error(400)
    assert message in error["message"]
    assert error["param"].split(".")[0] in fields


def test_a_long_input_is_refused_or_truncated(agent):
    body = {"input": "x" * 3000, "max_output_tokens": 48}
    assert agent.post(RESPONSES, body).error(400)["code"] == "context_length_exceeded"
    reply = agent.post(RESPONSES, body | {"truncation": "auto"}).json()
    assert reply["usage"]["input_tokens"] == 2000
