"""/v1/messages, through Anthropic's SDK."""

import re

import anthropic
import pytest
from agent_api import (
    ANTHROPIC_TOOLS,
    ASK,
    ASK_BOTH,
    MESSAGES,
    THOUGHT,
    Forecast,
    anthropic_client,
    chat_call,
    chat_call_id,
    chat_result,
    error_message,
    hello,
    named_events,
    say,
    stages,
)
from api_server import CHAT, NAME

BASE = {"model": NAME, "max_tokens": 200}
SEEDED = BASE | {"extra_body": {"seed": 1}}
THINK = {"thinking": {"type": "adaptive"}}
HI = [say("user", "Hi")]


@pytest.fixture(scope="module")
def messages(agent):
    with anthropic_client(agent) as client:
        yield client.messages


def test_a_reply_is_the_chats(agent, messages):
    system = "Be kind, for longer than a page."
    chat = agent.post(CHAT, {"messages": [say("system", system), *HI], "seed": 1}).json()
    reply = messages.create(**SEEDED, **THINK, system=system, messages=HI)
    thought, answer = reply.content
    message, usage = chat["choices"][0]["message"], chat["usage"]
    assert re.fullmatch(THOUGHT, thought.thinking.strip())
    assert (thought.thinking, answer.text) == (message["reasoning"], message["content"])
    assert reply.usage.cache_read_input_tokens > 0
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == usage["prompt_tokens"]
    assert reply.usage.output_tokens == usage["completion_tokens"]
    reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"]
    assert reply.usage.output_tokens_details.thinking_tokens == reasoning_tokens > 0
    assert (reply.seed, reply.system_fingerprint) == (1, chat["system_fingerprint"])
    assert (reply.stop_reason, reply.id) == ("end_turn", f"msg_{reply._request_id}")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"output_config": {"effort": "high"}}, True),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, True),
    ],
)
def test_a_model_thinks_only_if_asked(messages, fields, thinks):
    reply = messages.create(**BASE, messages=HI, **fields)
    assert [block.type for block in reply.content] == ["thinking"] * thinks + ["text"]
    assert (reply.usage.output_tokens_details.thinking_tokens > 0) == thinks


def test_thinking_has_a_budget(messages):
    reply = messages.create(**BASE, messages=HI, thinking={"type": "enabled", "budget_tokens": 1})
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert reply.content[0].thinking.strip() == "Let me"


def test_a_tool_call_and_its_follow_up(messages):
    asked = [say("user", ASK)]
    first = messages.create(**BASE, messages=asked, tools=ANTHROPIC_TOOLS)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Oslo"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "snowy"}
    history = [*asked, say("assistant", first.content), say("user", [result])]
    second = messages.create(**BASE, messages=history, tools=ANTHROPIC_TOOLS)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "It is snowy in Oslo.")


def test_a_typed_output(messages):
    asked = [say("user", "It is rainy in Lima.")]
    forecast = messages.parse(**BASE, messages=asked, output_format=Forecast).parsed_output
    assert (forecast.city, forecast.sky) == ("Lima", "rainy")


TOOLS = {"tools": ANTHROPIC_TOOLS, "messages": [say("user", ASK_BOTH)]}
ONE_CALL = {"type": "auto", "disable_parallel_tool_use": True}
STREAMS = {
    "text": (THINK, ["thinking", "text"], "end_turn"),
    "two calls": (THINK | TOOLS, ["thinking", "tool_use", "tool_use"], "tool_use"),
    "one call": (TOOLS | {"tool_choice": ONE_CALL}, ["tool_use"], "tool_use"),
    "any call": (
        TOOLS | {"messages": HI, "tool_choice": {"type": "any"}},
        ["tool_use"],
        "tool_use",
    ),
    "a stop sequence": ({"stop_sequences": ["none", "friend"]}, ["text"], "stop_sequence"),
    "cut short": (THINK | {"max_tokens": 3}, ["thinking"], "max_tokens"),
    "nothing": ({"max_tokens": 0}, [], "max_tokens"),
}


@pytest.mark.parametrize("case", STREAMS)
def test_a_stream_joins_to_the_plain_reply(agent, messages, case):
    fields, blocks, reason = STREAMS[case]
    fields = {"messages": HI} | fields
    plain = messages.create(**SEEDED | fields)
    with messages.stream(**SEEDED | fields) as stream:
        joined = stream.get_final_message()
    assert ([block.type for block in plain.content], plain.stop_reason) == (blocks, reason)
    assert plain.stop_sequence == ("friend" if reason == "stop_sequence" else None)
    shown = {"include": {"content", "stop_reason", "stop_sequence"}, "exclude_none": True}
    assert joined.model_dump(**shown) == plain.model_dump(**shown)
    assert joined.usage.output_tokens == plain.usage.output_tokens
    events = named_events(agent.post(MESSAGES, fields | {"seed": 1, "stream": True}))
    block = [f"content_block_{stage}" for stage in ("start", "delta", "stop")]
    assert stages(events) == [
        "message_start",
        *block * len(blocks),
        "message_delta",
        "message_stop",
    ]


def test_a_named_call_that_is_cut_has_no_input(messages):
    fields = BASE | TOOLS | {"tool_choice": {"type": "tool", "name": "get_weather"}}
    whole = messages.create(**fields)
    assert whole.content[0].input == {"city": "Lima"}
    cut = messages.create(**fields | {"max_tokens": whole.usage.output_tokens - 1})
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_reply_goes_on_from_the_assistants_words(messages):
    reply = messages.create(**BASE, messages=[*HI, say("assistant", "Welcome")])
    assert reply.content[0].text == ", friend."


def texts(*strings):
    return [{"type": "text", "text": s, "cache_control": {"type": "ephemeral"}} for s in strings]


def use(call_id, name, arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content} | more


# The system prompt and the messages, and then the chat that they mean.
HISTORIES = {
    "blocks": (
        texts("x-anthropic-billing-header: cch=1f;", "a", "b"),
        [say("user", texts("c", ASK))],
        [say("system", "a\nb"), say("user", f"c\n{ASK}")],
    ),
    "one role twice": ("", [say("user", "a"), say("user", ASK)], [say("user", f"a\n{ASK}")]),
    "a late system message": (
        "a",
        [say("user", "b"), say("system", texts("c")), say("user", ASK)],
        [say("system", "a"), say("user", "b"), say("system", "c"), say("user", ASK)],
    ),
    "calls and results": (
        None,
        [
            say(
                "assistant",
                [
                    {"type": "thinking", "thinking": "a", "signature": "any"},
                    {"type": "redacted_thinking", "data": "b"},
                    *texts("c"),
                    use("1", "f", {"y": 1, "x": [None]}),
                    use("2", "g", {}),
                ],
            ),
            say(
                "user", [result("1", texts("d", "e")), result("2", "f", is_error=True), *texts(ASK)]
            ),
        ],
        [
            say("assistant", "c")
            | {
                "reasoning": "a",
                "tool_calls": [
                    chat_call("1", "f", '{"y": 1, "x": [null]}'),
                    chat_call("2", "g", "{}"),
                ],
            },
            chat_result("1", "d\ne"),
            chat_result("2", "Error:\nf"),
            say("user", ASK),
        ],
    ),
}


@pytest.mark.parametrize("case", HISTORIES)
def test_blocks_give_the_prompt_of_their_chat(agent, messages, case):
    system, history, chat = HISTORIES[case]
    fields = THINK | {"system": system, "messages": history, "tools": ANTHROPIC_TOOLS}
    reply = messages.create(**SEEDED, **fields)
    assert reply.content[-1].id == chat_call_id(agent, chat)
    count = messages.count_tokens(model=NAME, **fields).input_tokens
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


CLAUDE_CODE = {
    "model": NAME,
    "max_tokens": 32000,
    "system": texts("x-anthropic-billing-header: cch=1f;", "Write code."),
    "messages": [say("user", texts("<system-reminder/>", ASK))],
    "metadata": {"user_id": "someone"},
    "thinking": {"type": "enabled", "budget_tokens": 31999},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}


def test_what_claude_code_sends(agent):
    reply = agent.post(f"{MESSAGES}?beta=true", CLAUDE_CODE | {"tools": ANTHROPIC_TOOLS})
    assert named_events(reply)[-2]["delta"]["stop_reason"] == "tool_use"


def test_a_model_that_cannot_think_may_be_asked_to(server):
    body = CLAUDE_CODE | {"max_tokens": 2, "ignore_eos": True}
    assert named_events(server.post(MESSAGES, body))[-2]["usage"]["output_tokens"] == 2


def test_the_context_ends_a_reply_or_refuses_a_prompt(messages):
    def asking(size):
        return {"model": NAME, "messages": [say("user", "x" * size)], **THINK}

    fits = 2048 - messages.count_tokens(**asking(0)).input_tokens
    reply = messages.create(max_tokens=100, **asking(fits - 3))
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 3)
    for size in (fits, fits + 1):
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            messages.create(max_tokens=100, **asking(size))
    assert messages.count_tokens(**asking(fits + 1)).input_tokens == 2049


IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
REFUSALS = [
    ({"messages": None}, "messages is missing"),
    ({"messages": []}, "messages must be a list of at least one"),
    ({"messages": [say("tool", "a")]}, "messages[0]: role must be"),
    ({"messages": [{"role": "user"}]}, "messages[0]: content must be"),
    ({"messages": [say("user", [IMAGE])]}, "messages[0]: content[0]: the type 'image'"),
    ({"messages": [say("user", [result("1", [IMAGE])])]}, "content[0]: content[0]: the type"),
    ({"messages": [say("user", [use("1", "f", {})])]}, "a user's blocks are"),
    ({"messages": [say("assistant", [use("1", "f", "{}")])]}, "input must be an object"),
    ({"system": 3}, "system must be a string or a list"),
    ({"sytem": "a"}, "did you mean system?"),
    ({"stop_sequences": [3]}, "stop_sequences must be"),
    ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0]: the type 'web_search"),
    ({"tools": [{"name": "f", "parameters": {}}]}, "tools[0]: input_schema must be an object"),
    ({"tool_choice": "auto"}, "tool_choice must be an object"),
    ({"tool_choice": {"type": "required"}}, "use auto, any, tool or none"),
    ({"thinking": {"type": "on"}}, "thinking: the type 'on'"),
    ({"thinking": {"type": "enabled", "budget_tokens": "a"}}, "thinking.budget_tokens must be"),
    ({"output_config": {"format": {"type": "json"}}}, "output_config: format must be"),
    ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
]


@pytest.mark.parametrize(("fields", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_a_refusal_speaks_of_the_clients_own_field(agent, fields, message):
    for path in (MESSAGES, f"{MESSAGES}/count_tokens"):
        assert message in error_message(agent.post(path, hello(path) | fields), path, 400)


def test_the_sdk_knows_an_errors_type(messages):
    with pytest.raises(anthropic.NotFoundError) as caught:
        messages.create(model="claude", max_tokens=1, messages=HI)
    assert caught.value.body["error"]["type"] == "not_found_error"
