"""A message reaches the prompt or is refused, and what else a prompt depends on is reported."""

import json
import shutil
from datetime import date

import pytest
from api_server import CHAT, COMPLETIONS, HELLO

# A request chooses one of these with the variable `style`.
STYLES = {
    "three roles": "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
    "[{{ m.role }}:{{ m.content | trim | upper }}]{% endfor %}",
    "system first": "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    "[{{ m.role }}:{{ m.content }}]{% endif %}{% endfor %}",
    "strict": "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('system comes first') }}{% endif %}[{{ m.content }}]{% endfor %}",
    "parts": "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}",
    "cut short": "{{ messages[0].content[:20] }}",
    "first call": "{% for m in messages %}"
    "[{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}]{% endfor %}",
    "own field": "{{ messages[0].content }} {{ messages[0].names }}",
    "variables": "{{ mood }} {{ n }} {{ other }} {{ messages[0].content }}",
    "two efforts": "{% if reasoning_effort not in ['medium', 'xhigh'] %}"
    "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }}{{ messages[0] }}"
    "{{ messages[1:] | rejectattr('role', 'eq', 'system') | list }}",
    "any effort": "{{ reasoning_effort }}{{ messages[0] }}",
    "date": "{{ strftime_now('%Y-%m-%d %H:%M:%S') }} {{ messages[0].content }}",
}
TEMPLATE = "{# 'developer' #}" + "".join(
    f"{{% if style == '{name}' %}}{source}{{% endif %}}" for name, source in STYLES.items()
)
FLAGS = ["--chat-template", TEMPLATE]


def chat(*turns):
    """Each turn is a message, or "role: content"."""
    return [
        dict(zip(["role", "content"], turn.split(": "), strict=True))
        if isinstance(turn, str)
        else turn
        for turn in turns
    ]


def calls(*names):
    made = [{"type": "function", "function": {"name": n, "arguments": "{}"}} for n in names]
    return {"role": "assistant", "content": "Wait.", "tool_calls": made}


def ask(server, messages, **variables):
    request = {"messages": messages, "max_tokens": 1, "seed": 0, "return_token_ids": True}
    return server.post(CHAT, request | {"chat_template_kwargs": variables})


def prompt_of(server, reply):
    return server.post("/detokenize", {"tokens": reply.json()["prompt_token_ids"]}).json()["prompt"]


@pytest.fixture(scope="module")
def styled(start):
    # Fourteen hours ahead of UTC, where the date is never that of twelve hours behind.
    with start(*FLAGS, env={"TZ": "EAST-14"}) as server:
        yield server


PROMPTS = {
    "developer": ("three roles", ["developer: a", "user: b"], "[system:A][user:B]"),
    "developer stays in place": ("three roles", ["user: a", "developer: b"], "[user:A][system:B]"),
    "developer joins the system message": (
        "system first",
        ["system: a", "user: b", "developer: c"],
        "[system:a\n\nc][user:b]",
    ),
    "developer moves to the start": ("strict", ["user: a", "developer: b"], "[b][a]"),
    "nothing to lose": ("three roles", ["user: a", "tool: "], "[user:A]"),
    "text beside a call": ("first call", ["user: a", calls("f")], "[a][f]"),
    "refusal": ("strict", [{"role": "assistant", "content": None, "refusal": "No."}], "[No.]"),
    "refusal as a part": (
        "strict",
        [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}],
        "[No.]",
    ),
    "a client's own fields": ("strict", [HELLO[0] | {"id": "7", "context": {"a": 1}}], "[hello]"),
    "an empty reply sent back": ("strict", [{"role": "assistant", "content": None, "id": 7}], "[]"),
    "a template's own field": ("own field", [HELLO[0] | {"names": "a"}], "hello a"),
}


@pytest.mark.parametrize(("style", "turns", "want"), PROMPTS.values(), ids=PROMPTS)
def test_messages_reach_the_prompt(styled, style, turns, want):
    assert prompt_of(styled, ask(styled, chat(*turns), style=style)) == want


DROPPED = "the chat template would drop"
LOSSES = {
    "unknown role": ("three roles", ["user: a", "tool: b"], f"messages[1]: {DROPPED}"),
    "misspelt role": ("three roles", ["usr: a"], "whose role is 'usr'"),
    "a role's case": ("system first", ["User: a"], "unknown role 'User'; did you mean user?"),
    "a role's padding": ("system first", [" tool.: a"], "did you mean tool?"),
    "text that is also elsewhere": ("three roles", ["user: A", "tool: A"], "role is 'tool'"),
    "late system message": ("system first", ["user: a", "system: b"], f"messages[1]: {DROPPED}"),
    "lost beside a developer": (
        "three roles",
        ["system: a", "developer: b", "tool: c"],
        f"messages[2]: {DROPPED}",
    ),
    "template for parts": ("parts", ["user: a"], DROPPED),
    "end of a text": ("cut short", ["user: " + "a" * 21], DROPPED),
    "second call": ("first call", ["user: a", calls("f", "g")], "some of its tool_calls"),
    "contents": (
        "strict",
        [{"role": "user", "contents": "What is 2+2?"}],
        "messages[0]: unknown field 'contents'; did you mean content?",
    ),
    "text under another name": ("strict", [{"role": "user", "parts": ["a"]}], "field 'parts'"),
    "a part's field": ("strict", [{"role": "system", "text": "a"}], "unknown field 'text'"),
    "tool_call": ("strict", [HELLO[0] | {"tool_call": [{}]}], "did you mean tool_calls?"),
    "a role alone": ("strict", [{"role": "user"}], "content is missing"),
}


@pytest.mark.parametrize(("style", "turns", "message"), LOSSES.values(), ids=LOSSES)
def test_a_loss_is_refused(styled, style, turns, message):
    assert message in ask(styled, chat(*turns), style=style).error(400)["message"]


@pytest.mark.parametrize("field", ["system", "system_prompt", "instructions"])
def test_a_system_prompt_beside_the_messages_is_refused(server, field):
    request = {"messages": HELLO, "max_tokens": 1}
    error = server.post(CHAT, request | {field: "Be brief."}).error(400)
    assert error["param"] == field and "system message" in error["message"]
    assert server.post(CHAT, request | {field: ""}).status == 200


def test_an_effort_that_the_template_refuses_becomes_the_nearest(styled):
    def ask_for(effort, style="two efforts", messages=HELLO, **variables):
        request = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
        request |= {
            "reasoning_effort": effort,
            "chat_template_kwargs": variables | {"style": style},
        }
        return styled.post(CHAT, request)

    for effort, want in [("minimal", "medium"), ("high", "xhigh"), ("max", "xhigh")]:
        assert prompt_of(styled, ask_for(effort)).startswith(want)
    assert ask_for("high", messages=chat("user: a", "developer: b")).status == 200
    assert prompt_of(styled, ask_for("high", "any effort")).startswith("high")
    for reply in ask_for("none"), ask_for("high", reasoning_effort="high"):
        assert "no such effort" in reply.error(400)["message"]


def test_calls_need_a_template_that_knows_them(server):
    error = ask(server, chat("user: a", calls("f"))).error(400)
    assert f"messages[1]: {DROPPED} its tool_calls" in error["message"]


def generate(lockstep, model, *flags, **options):
    command = ["generate", model, "--max-tokens", 0, "--echo", *flags]
    return lockstep.run(*command, **options)


def test_a_template_that_names_the_developer_gets_that_role(lockstep, model):
    template = "{{ messages[0].role == 'developer' }} {{ messages[0].content }}"
    line = json.dumps({"messages": chat("developer: a")})
    done = generate(lockstep, model, "--chat-template", template, "--input", "-", input=line)
    assert "True a" in done.stdout


def test_a_developer_moves_to_the_start_though_the_template_names_it(lockstep, model):
    template = STYLES["strict"].replace("== 'system'", "in ['system', 'developer']")
    line = json.dumps({"messages": chat("user: a", "developer: b")})
    done = generate(lockstep, model, "--chat-template", template, "--input", "-", input=line)
    assert "[b][a]" in done.stdout


@pytest.mark.parametrize("source", ["### User: {prompt}", "{# messages #}{{ prompt }}", ""])
def test_a_template_must_read_the_messages(lockstep, model, tmp_path, source):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(source)
    for flags in [[], ["--chat-template", folder / "chat_template.jinja"]]:
        done = generate(lockstep, folder, "a", "--chat", *flags, status=1)
        assert "never reads the variable messages" in done.stderr


def test_default_variables_yield_to_a_request(start):
    defaults = json.dumps({"style": "variables", "mood": "calm", "n": 1})
    with start(*FLAGS, "--default-chat-template-kwargs", defaults) as server:
        for variables, want in [
            ({}, "calm 1  hello"),
            ({"n": False, "other": 2}, "calm False 2 hello"),
            ({"mood": "auto", "n": None, "other": None}, "calm 1 None hello"),
        ]:
            assert prompt_of(server, ask(server, HELLO, **variables)) == want


@pytest.mark.parametrize(
    ("defaults", "message"),
    [("{'a': 1}", "must be JSON"), ("[1]", "must be an object"), ('{"messages": 1}', "cannot set")],
)
def test_bad_default_variables_are_refused(lockstep, model, defaults, message):
    flags = ["a", "--default-chat-template-kwargs", defaults]
    done = generate(lockstep, model, *flags, status=None)
    assert done.returncode != 0
    assert f"--default-chat-template-kwargs {message}" in done.stderr


def test_the_date_is_reported_and_in_the_fingerprint(start, styled):
    def dated(server):
        reply = ask(server, HELLO, style="date")
        day = reply.json()["chat_template_date"]
        assert prompt_of(server, reply) == f"{date.fromisoformat(day)} 00:00:00 hello"
        return day, reply.json()["system_fingerprint"]

    def undated(server):
        replies = [ask(server, HELLO, style="strict"), server.post(COMPLETIONS, {"prompt": "a"})]
        assert not any("chat_template_date" in reply.json() for reply in replies)
        return {reply.json()["system_fingerprint"] for reply in replies}

    with start(*FLAGS, env={"TZ": "WEST+12"}) as behind:
        (west_day, west), usual = dated(behind), undated(behind)
    day, east = dated(styled)
    assert day > west_day
    assert len({east, west, *usual}) == 3
    with start(*FLAGS, "--chat-template-date", west_day, env={"TZ": "EAST-14"}) as pinned:
        assert dated(pinned) == (west_day, west)
        assert undated(pinned) == undated(styled) == usual
        request = {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"style": "date"}}
        for event in pinned.post(CHAT, request | {"stream": True}).events():
            assert (event["chat_template_date"], event["system_fingerprint"]) == (west_day, west)


# Like Mistral's: the effort is the only switch, and reasoning is a part of the content.
THINKER = (
    "{% if reasoning_effort | default('none') not in ['none', 'high'] %}"
    "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort | default('none') }}"
    "{% for m in messages %}({% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' "
    "else p.text }}{% endfor %}{% endif %}){% endfor %}"
)


@pytest.fixture(scope="module")
def thinker(start):
    with start("--chat-template", THINKER, "--reasoning-parser", "none") as server:
        yield server


def test_thinking_sets_the_effort_where_that_is_the_only_switch(thinker):
    """This API does not return the prompt, so greedy text stands for it."""
    body = {"messages": HELLO, "max_tokens": 40, "temperature": 0}
    off, on = (
        thinker.post(CHAT, body | {"reasoning_effort": effort}).json()["choices"][0]["message"][
            "content"
        ]
        for effort in ("none", "high")
    )
    assert on != off
    for fields, want in [
        ({}, off),
        ({"thinking": {"type": "adaptive"}}, on),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, off),
    ]:
        assert thinker.post("/v1/messages", body | fields).json()["content"][0]["text"] == want


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "b", "reasoning": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "b"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "b"]},
    ],
)
def test_reasoning_comes_back_as_a_part(thinker, reply):
    body = {"messages": chat("user: a", reply | {"role": "assistant"}), "max_tokens": 0}
    body |= {"continue_final_message": True, "add_generation_prompt": False}
    text = thinker.post(CHAT, body | {"return_prompt_text": True}).json()["prompt_text"]
    assert text == "none(a)([THINK]Hm.[/THINK]b"
