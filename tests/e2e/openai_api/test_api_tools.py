"""Tool calls and reasoning, with the model of agent_model.py, whose docstring says what it does."""

import json
import re

import agent_model
import pytest

CHAT = "/v1/chat/completions"
THOUGHT = r"Let me \w+ \w+\."


def tool(name, properties, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


TOOLS = [tool("get_weather", {"city": {"type": "string"}}), tool("get_time", {})]
WEATHER = ("get_weather", '{"city": "Oslo"}')


def ask(text="How is Oslo?", **fields):
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "tools": TOOLS, "seed": 1, "max_tokens": 64} | fields


def calls_of(message):
    return [tuple(call["function"].values()) for call in message.get("tool_calls", [])]


def reply(agent, body):
    (choice,) = agent.post(CHAT, body).json()["choices"]
    return choice["message"], choice["finish_reason"]


def test_a_call_and_its_follow_up(agent):
    with agent.client() as client:
        body = ask(model="")
        (first,) = client.chat.completions.create(**body).choices
        (call,) = first.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
        body["messages"] += [first.message, result]
        (second,) = client.chat.completions.create(**body).choices
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.arguments) == WEATHER
    assert re.fullmatch(r"call_[0-9A-Za-z]{24}", call.id)
    assert (second.finish_reason, second.message.content) == ("stop", "It is sunny in Oslo.")
    assert second.message.tool_calls is None


def test_a_stream_gives_the_same_messages(agent):
    body = ask("Oslo, and when?", model="", n=2)
    with agent.client() as client:
        whole = client.chat.completions.create(**body)
        with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as s:
            joined = s.get_final_completion()

    def summary(choice):
        m = choice.message
        calls = [(c.id, c.function.name, c.function.arguments) for c in m.tool_calls]
        return choice.finish_reason, m.content or None, m.reasoning, m.reasoning_content, calls

    assert list(map(summary, joined.choices)) == list(map(summary, whole.choices))
    assert joined.usage.completion_tokens_details == whole.usage.completion_tokens_details
    assert len({call.id for choice in whole.choices for call in choice.message.tool_calls}) == 4


def test_ids_follow_the_seed_and_the_prompt(agent):
    bodies = [ask(), ask(), ask(seed=2), ask("And Oslo?")]
    ids = [reply(agent, body)[0]["tool_calls"][0]["id"] for body in bodies]
    assert ids[0] == ids[1] and len(set(ids)) == 3


def test_without_parallel_calls_the_first_ends_the_reply(agent):
    both, _ = reply(agent, ask("Oslo, and when?"))
    (one,) = agent.post(CHAT, ask("Oslo, and when?", parallel_tool_calls=False)).json()["choices"]
    assert calls_of(both) == [WEATHER, ("get_time", "{}")]
    assert one["message"]["tool_calls"] == both["tool_calls"][:1]
    assert (one["finish_reason"], one["stop_reason"]) == ("tool_calls", None)


def test_what_is_no_call_is_content(agent):
    message, finish = reply(agent, ask(max_tokens=9))
    assert (message["content"], finish) == ('<tool_call>\n{"name": "get_weather', "length")
    message, finish = reply(agent, ask(tool_choice="none"))
    assert (calls_of(message), finish) == ([], "stop")
    assert message["content"].startswith("<tool_call>")


def test_reasoning_is_split_off_and_counted(agent):
    shown = agent.post(CHAT, ask(tools=[])).json()
    hidden = agent.post(CHAT, ask(tools=[], include_reasoning=False)).json()
    message = shown["choices"][0]["message"]
    assert re.fullmatch(THOUGHT, message["reasoning"])
    assert message["reasoning_content"] == message["reasoning"]
    assert re.fullmatch(r"\w+, friend\.", message["content"])
    assert hidden["choices"][0]["message"]["content"] == message["content"]
    assert "Let me" not in json.dumps(hidden)
    for whole in shown, hidden:  # <think>, three tokens of words, and </think>
        assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}


def test_no_effort_turns_reasoning_off(agent):
    whole = agent.post(CHAT, ask(reasoning_effort="none")).json()
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}
    assert calls_of(whole["choices"][0]["message"]) == [WEATHER]
    overruled = ask(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert reply(agent, overruled)[0]["reasoning"]


def test_tokenize_counts_the_tools(agent):
    body = {"messages": ask()["messages"], "tools": TOOLS}
    usage = agent.post(CHAT, ask()).json()["usage"]
    assert agent.post("/tokenize", body).json()["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"tools": {}}, "tools", "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, "tools", 'tools[0]: type must be "function"'),
        ({"tools": [{"name": "f"}]}, "tools", "a tool must be"),
        ({"tools": [tool("a b", {})]}, "tools", "name must be 1 to 128 bytes"),
        ({"tools": [tool("f", {}, parameter={})]}, "tools", "did you mean parameters?"),
        ({"tools": TOOLS * 2}, "tools", "tools[2]: an earlier tool is also named 'get_weather'"),
        ({"tools": TOOLS * 513}, "tools", "the limit is 1024"),
        ({"tool_choice": "any"}, "tool_choice", 'must be "none", "auto", "required" or'),
        ({"tool_choice": "required", "tools": []}, "tool_choice", "there are no tools"),
        ({"tool_choice": {"function": {"name": "f"}}}, "tool_choice", "not among the tools"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "none, minimal, low"),
    ],
)
def test_a_wrong_field_is_named(agent, fields, param, message):
    error = agent.post(CHAT, ask(**fields)).error(400)
    assert error["param"] == param and message in error["message"]


def test_a_prompt_takes_no_tools(agent):
    error = agent.post("/v1/completions", {"prompt": "Hi", "tools": TOOLS}).error(400)
    assert "tools is for a chat" in error["message"]


def test_batch_files_give_what_the_server_does(lockstep, agent_folder, agent):
    body = ask("Oslo, and when?")
    message, _ = reply(agent, body)
    (native,) = lockstep.generate(agent_folder, [body])
    (line,) = lockstep.generate(agent_folder, [{"custom_id": "a", "url": CHAT, "body": body}])
    assert line["response"]["body"]["choices"][0]["message"] == message
    assert (native["text"], native["finish_reason"]) == ("", "tool_calls")
    assert all(native[key] == message[key] for key in ("reasoning", "tool_calls"))


def test_the_command_line_shows_reasoning_and_calls(lockstep, agent_folder):
    thought = rf"<think>\n{THOUGHT}\n</think>\n\n"
    done = lockstep.run("generate", agent_folder, "--chat", "Oslo?", "--tools", json.dumps(TOOLS))
    assert re.fullmatch(thought + re.escape('get_weather({"city": "Oslo"})\n'), done.stdout)
    done = lockstep.run("chat", agent_folder, input="Hi\nHi\n")
    assert re.fullmatch(rf"({thought}\w+, friend\.\n){{2}}", done.stdout)


def test_flags_overrule_the_template_and_change_the_fingerprint(lockstep, agent_folder):
    flags = ["--reasoning-parser", "none", "--tool-call-parser", "none"]
    (usual,) = lockstep.generate(agent_folder, [ask(tools=[])])
    raw, refused = lockstep.generate(agent_folder, [ask(tools=[]), ask()], *flags, status=None)
    assert raw["text"] == f"<think>\n{usual['reasoning']}\n</think>\n\n{usual['text']}"
    assert raw["fingerprint"] != usual["fingerprint"]
    assert "--tool-call-parser" in refused["error"]
    done = lockstep.run("serve", agent_folder, "--tool-call-parser", "pythonic", status=None)
    assert done.returncode != 0 and "hermes" in done.stderr


def test_tools_get_the_template_that_is_kept_for_them(lockstep, tmp_path):
    folder = agent_model.write(tmp_path)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = [
        {"name": "default", "template": "{{ messages[0].content }}"},
        {"name": "tool_use", "template": agent_model.TEMPLATE},
    ]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    called, plain = lockstep.generate(folder, [ask(), ask("abc", tools=[], max_tokens=1)])
    assert calls_of(called) == [WEATHER]
    assert plain["prompt_token_ids"] == list(b"abc")


STRICT = [tool("get_weather", {"city": {"type": "string"}}, strict=True), tool("get_time", {})]


def test_a_grammar_leaves_a_good_call_as_it_was_and_streams_it(agent):
    free, _ = reply(agent, ask("Oslo, and when?"))
    for fields in {"tools": STRICT}, {"tool_choice": "required"}:
        held, finish = reply(agent, ask("Oslo, and when?", **fields))
        assert (calls_of(held), finish) == (calls_of(free), "tool_calls")
        assert re.fullmatch(THOUGHT, held["reasoning"])
    events = agent.post(CHAT, ask(tools=STRICT, stream=True)).events()
    first, *rest = [c for e in events for c in e["choices"][0]["delta"].get("tool_calls", [])]
    assert list(first) == ["index", "id", "type", "function"] and len(rest) > 1
    assert all(list(piece) == ["index", "function"] for piece in rest)
    assert "".join(piece["function"]["arguments"] for piece in [first, *rest]) == WEATHER[1]


def test_a_named_call_is_made_even_if_the_model_would_not(agent):
    named = {"type": "function", "function": {"name": "get_time"}}
    message, finish = reply(agent, ask(tool_choice=named))
    assert ([name for name, _ in calls_of(message)], finish) == (["get_time"], "stop")


def test_a_forced_call_that_is_cut_says_so(agent):
    for cut in {"max_tokens": 11}, {"stop": "Oslo"}:
        message, finish = reply(agent, ask(tool_choice="required", **cut))
        assert (calls_of(message), finish) == ([("get_weather", '{"city": "')], "length")


def test_a_strict_call_that_a_stop_string_cuts_says_so(agent):
    strict = [tool("get_weather", {"city": {"type": "string"}}, strict=True)]
    message, finish = reply(agent, ask(tools=strict, stop="Oslo"))
    assert (calls_of(message), finish) == ([("get_weather", '{"city": "')], "length")
    assert reply(agent, ask(tools=strict, stop="Let"))[1] == "stop"


def test_a_budget_forces_the_end_of_the_reasoning(agent):
    message, _ = reply(agent, ask(thinking_token_budget=1))
    assert (message["reasoning"], calls_of(message)) == ("Let me", [WEATHER])
    assert reply(agent, ask(thinking_token_budget=3)) == reply(agent, ask())


def test_a_model_without_tools_can_only_be_forced(lockstep, model):
    flag = [tool("set", {"on": {"type": "boolean"}})]
    flag[0]["function"]["parameters"]["additionalProperties"] = False
    requests = [ask(tools=flag), ask(tools=flag, tool_choice="required", max_tokens=200)]
    refused, forced = lockstep.generate(model, requests, status=None)
    assert "the chat template would not show them to the model" in refused["error"]
    ((name, arguments),) = calls_of(forced)
    assert name == "set" and json.loads(arguments) in ({"on": True}, {"on": False})


def test_several_tokens_in_a_step_change_nothing(lockstep, agent_folder):
    settings = [
        {},
        {"parallel_tool_calls": False},
        {"tool_choice": "required", "n": 2},
        {"tools": STRICT, "thinking_token_budget": 1},
    ]
    requests = [ask("Oslo, and when?", **fields) for fields in settings]
    drafted = ["--draft-model", agent_folder, "--fixed-speculation", "--tp", 2]
    assert lockstep.generate(agent_folder, requests, *drafted) == lockstep.generate(
        agent_folder, requests
    )
