"""gpt-oss's format, from the prompt to the parsed reply, in each API. The model is random, so its
replies are given to it as `output_prefix`, or made by a grammar."""

import json

import checkpoints
import jsonschema
import pytest
import tokenizers
from agent_api import (
    ANTHROPIC_TOOLS,
    CHAT_TOOLS,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOLS,
    chat_call,
    chat_result,
    hello,
    named_events,
    say,
)
from api_server import CHAT

MARKERS = ["start", "end", "message", "channel", "constrain", "call", "return"]
FIRST_MARKER = 258
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ANSWER = ANALYSIS + "<|channel|>final<|message|>Sunny.<|return|>"
CALL = (
    f"{ANALYSIS}<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>"
    'commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>'
)
RESULT = 'It is "sunny".\nWarm, too.'

# As the openai-harmony package renders it.
SECOND_TURN = """\
<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: 2025-08-05

Reasoning: high

# Valid channels: analysis, commentary, final. Channel must be included for every message.
Calls to these tools must go to the commentary channel: 'functions'.<|end|>\
<|start|>developer<|message|># Instructions

Be brief.

# Tools

## functions

namespace functions {

// Looks at the sky.
type get_weather = (_: {
city: string,
}) => any;

// Reads a clock.
type get_time = (_: {
}) => any;

} // namespace functions<|end|>\
<|start|>user<|message|>Hi<|end|>\
<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>\
<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>\
<|start|>assistant to=functions.get_weather<|channel|>commentary json<|message|>\
{"city":"Oslo"}<|call|>\
<|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>It is "sunny".
Warm, too.<|end|><|start|>assistant"""


@pytest.fixture(scope="module")
def oss(start, tmp_path_factory):
    """Its configs name no marker as EOS, and its template is known by two phrases."""
    variant = checkpoints.Variant(
        layers=1, hidden=64, heads=2, ffn=128, vocab=FIRST_MARKER + len(MARKERS), positions=2048
    )
    folder = checkpoints.write(variant, tmp_path_factory.mktemp("oss"), tokenizer=False)
    config = checkpoints.make_config(variant) | {"eos_token_id": FIRST_MARKER - 1}
    checkpoints.write_json(folder / "config.json", config)
    checkpoints.write_tokenizer(folder, FIRST_MARKER)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{marker}|>" for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<|start|>system<|message|># Valid channels")
    with start("--chat-template-date", "2025-08-05", model=folder) as server:
        server.saying = lambda text: {"output_prefix": tokenizer.encode(text).ids, "seed": 1}
        yield server


def prompt(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 0, "return_prompt_text": True} | fields
    return server.post(CHAT, body).json()["prompt_text"]


def second_turn():
    call = chat_call("c", "get_weather", '{"city":"Oslo"}')
    reply = say("assistant", "On it.") | {"reasoning": "Hm.", "tool_calls": [call]}
    return [say("system", "Be brief."), say("user", "Hi"), reply, chat_result("c", RESULT)]


def test_a_chat_calls_and_answers(oss):
    messages = second_turn()
    body = {"messages": messages[:2], "tools": CHAT_TOOLS, "reasoning_effort": "high"}
    (choice,) = oss.post(CHAT, body | oss.saying(CALL)).json()["choices"]
    reply, (call,) = choice["message"], choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls"
    messages[2:] = [reply, chat_result(call["id"], RESULT)]
    assert prompt(oss, **body | {"messages": messages}) == SECOND_TURN

    events = oss.post(CHAT, body | oss.saying(ANSWER) | {"stream": True}).events()
    choices = [event["choices"][0] for event in events]
    assert "".join(c["delta"].get("reasoning") or "" for c in choices) == "Hm."
    assert "".join(c["delta"]["content"] or "" for c in choices) == "Sunny."
    assert choices[-1]["finish_reason"] == "stop"


def next_call_id(server, path, body):
    """It derives from every token of the prompt."""
    reply = server.post(path, body | server.saying(CALL)).json()
    if path == CHAT:
        return reply["choices"][0]["message"]["tool_calls"][0]["id"]
    return reply["output"][-1]["call_id"] if path == RESPONSES else reply["content"][-1]["id"]


@pytest.fixture(scope="module")
def chats_call_id(oss):
    body = {"messages": second_turn(), "tools": CHAT_TOOLS, "reasoning_effort": "high"}
    return next_call_id(oss, CHAT, body)


def test_responses_make_the_same_prompt(oss, chats_call_id):
    body = hello(RESPONSES, instructions="Be brief.", tools=RESPONSES_TOOLS)
    body["reasoning"] = {"effort": "high"}
    events = named_events(oss.post(RESPONSES, body | oss.saying(CALL) | {"stream": True}))
    items = events[-1]["response"]["output"]
    assert [item["type"] for item in items] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": items[2]["call_id"], "output": RESULT}
    body["input"] = [say("user", "Hi"), *items, result]
    assert next_call_id(oss, RESPONSES, body) == chats_call_id


def test_messages_make_the_same_prompt(oss, chats_call_id):
    body = hello(MESSAGES, system="Be brief.", tools=ANTHROPIC_TOOLS, max_tokens=500)
    body["output_config"] = {"effort": "max"}
    blocks = oss.post(MESSAGES, body | oss.saying(CALL)).json()["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": blocks[2]["id"], "content": RESULT}
    body["messages"] += [say("assistant", blocks), say("user", [result])]
    assert next_call_id(oss, MESSAGES, body).endswith(chats_call_id.removeprefix("call_"))


def test_reasoning_is_dropped_once_it_has_led_to_an_answer(oss):
    answer = say("assistant", "Sunny.") | {"reasoning": "So."}
    text = prompt(oss, [*second_turn(), answer, say("developer", "Go on."), say("user", "And?")])
    assert "analysis<|message|>" not in text
    assert "final<|message|>Sunny.<|end|><|start|>developer<|message|># Instructions" in text


@pytest.mark.parametrize(
    ("effort", "level"), [(None, "medium"), ("none", "low"), ("xhigh", "high")]
)
def test_an_effort_becomes_one_of_three(oss, effort, level):
    assert f"Reasoning: {level}\n" in prompt(oss, [say("user", "Hi")], reasoning_effort=effort)


def test_a_schema_becomes_typescript(oss):
    seat = {"type": "object", "properties": {"row": {"type": ["integer", "null"]}}}
    properties = {
        "class": {"type": "string", "enum": ["a", "b"], "default": "a", "description": "Which"},
        "items": {"type": "array", "items": seat, "title": "Seats"},
        "via": {"oneOf": [{"type": "string", "description": "A city"}, {"type": "boolean"}]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["items"]}
    tools = [{"function": {"name": "book", "parameters": parameters}}, {"function": {"name": "f"}}]
    assert (
        'type book = (_: {\n// Which\nclass?: "a" | "b", // default: a\n'
        "// Seats\n//\nitems: {\n    row?: number | null,\n    }[],\n"
        "via?:\n | string // A city\n | boolean\n,\n}) => any;\n\ntype f = () => any;\n"
    ) in prompt(oss, [say("user", "Hi")], tools=tools)


@pytest.mark.parametrize("required", [True, "row"])
def test_a_required_that_is_no_list_is_refused_by_name(oss, required):
    seat = {"type": "object", "properties": {"row": {"type": "integer"}}, "required": required}
    parameters = {"type": "object", "properties": {"seat": seat}}
    tools = [{"function": {"name": "f"}}, {"function": {"name": "book", "parameters": parameters}}]
    message = oss.post(CHAT, hello(CHAT, tools=tools)).error(400)["message"]
    assert f'tool book has "required": {json.dumps(required)}, but' in message


def test_a_call_that_does_not_parse_still_ends_the_reply(oss):
    body = hello(CHAT, tools=CHAT_TOOLS) | oss.saying(CALL.replace('"Oslo"}', "'Oslo"))
    reply = oss.post(CHAT, body).json()
    assert reply["usage"]["completion_tokens"] == len(body["output_prefix"])
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_grammars_hold_inside_the_channels(oss):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    schema["additionalProperties"] = False
    body = hello(CHAT, max_tokens=400) | oss.saying(ANALYSIS)
    typed = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }
    forced = {
        "tools": [{"function": {"name": "f", "parameters": schema}}],
        "tool_choice": "required",
    }
    answer, call = (
        oss.post(CHAT, body | x).json()["choices"][0]["message"] for x in (typed, forced)
    )
    assert answer["reasoning"] == call["reasoning"] == "Hm."
    for text in (answer["content"], call["tool_calls"][0]["function"]["arguments"]):
        jsonschema.validate(json.loads(text), schema)


def test_a_result_must_have_its_call(oss):
    error = oss.post(CHAT, {"messages": [say("user", "Hi"), chat_result("c", "4")]}).error(400)
    assert "must name a call" in error["message"]


def test_calls_in_messages_of_their_own_keep_their_results(oss):
    calls = [chat_call("a", "f", "{}"), chat_call("b", "g", "{}")]
    results = [chat_result("a", "1"), chat_result("b", "2")]
    apart = [say("assistant", None) | {"tool_calls": [call]} for call in calls]
    text = prompt(oss, [say("user", "Hi"), *apart, *results])
    assert "functions.f to=assistant<|channel|>commentary<|message|>1" in text
    assert text == prompt(oss, [say("user", "Hi"), apart[0] | {"tool_calls": calls}, *results])


def test_only_a_line_feed_ends_a_line_of_a_description(oss):
    tools = [{"function": {"name": "f", "description": "a\u2028b\r\n\nc\n"}}]
    assert "\n// a\u2028b\n// \n// c\ntype f" in prompt(oss, [say("user", "Hi")], tools=tools)


@pytest.mark.parametrize("fields", [{}, {"include_stop_str_in_output": True}])
def test_stop_strings_are_sought_in_the_messages_alone(oss, fields):
    def reply(text, *stop):
        body = hello(CHAT, tools=CHAT_TOOLS, stop=stop) | oss.saying(text) | fields
        choice = oss.post(CHAT, body).json()["choices"][0]
        return choice["message"], choice["stop_reason"]

    framing = ["final", "analysis", "assistant", "|", "end", "functions", "=", "json", ".S"]
    message, stop = reply(ANSWER, *framing)
    assert (message["reasoning"], message["content"], stop) == ("Hm.", "Sunny.", None)
    message, stop = reply(CALL, *framing)
    assert (message["tool_calls"][0]["function"]["arguments"], stop) == ('{"city":"Oslo"}', None)
    for text, first in [(ANSWER, "H"), (ANSWER, "S"), (CALL, "{"), ("Hi<|return|>", "H")]:
        assert reply(text, first)[1] == first


def test_a_given_reply_must_keep_to_the_grammar(oss):
    body = hello(CHAT, tools=CHAT_TOOLS, tool_choice="required")
    call = ANALYSIS + "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
    assert oss.post(CHAT, body | oss.saying(call + '{"city":"Oslo"}<|call|>')).status == 200
    thinking = body | {"thinking_token_budget": 9} | oss.saying("Hm.<|return|>")
    for wrong in body | oss.saying(call + '{"city":1}<|call|>'), thinking:
        assert oss.post(CHAT, wrong).error(400)["param"] == "output_prefix"


def test_a_default_is_written_as_the_library_writes_it(oss):
    default = {"a": [1e-7, 1e-10, -1.25e-5, 1e-4, 1.5e16, 2.0, 3], "b": ["1e-07", True, None]}
    parameters = {"type": "object", "properties": {"x": {"default": default}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    want = '{"a":[1e-7,1e-10,-0.0000125,0.0001,1.5e16,2.0,3],"b":["1e-07",true,null]}'
    assert f"// default: {want}\n" in prompt(oss, [say("user", "Hi")], tools=tools)


BIG = '{"a":[-18446744073709551616,1e999,7],"b":"\\" 1e999"}'


def test_numbers_of_any_size_go_out_and_come_back(oss):
    call = CALL.replace('{"city":"Oslo"}', BIG)
    reply = oss.post(MESSAGES, hello(MESSAGES, tools=ANTHROPIC_TOOLS) | oss.saying(call))
    assert f'"input":{BIG}'.encode() in reply.body

    result = {"type": "tool_result", "tool_use_id": "c", "content": "4"}
    chat = [say("user", "Hi"), say("assistant", None), chat_result("c", "4")]
    chat[1]["tool_calls"] = [chat_call("c", "f", BIG)]
    assert f"<|message|>{BIG}<|call|>" in prompt(oss, chat)

    block = {"type": "tool_use", "id": "c", "name": "f", "input": "BIG"}
    blocks = [say("user", "Hi"), say("assistant", [block]), say("user", [result])]
    body = json.dumps({"messages": blocks, "thinking": {"type": "adaptive"}})
    counted = oss.post(f"{MESSAGES}/count_tokens", body.replace('"BIG"', BIG).encode())
    usage = oss.post(CHAT, {"messages": chat, "max_tokens": 0}).json()["usage"]
    assert counted.json()["input_tokens"] == usage["prompt_tokens"]
