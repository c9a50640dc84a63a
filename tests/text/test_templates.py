"""Where a chat template comes from, what it is given, and the templates that models ship."""

import json

import jinja2
import pytest
from jinja_reference import render
from text_drivers import drive, published

USER = {"role": "user", "content": " What is 2 + 2? 字\n"}
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "<think>\nAdd.\n</think>\n\nFour. "}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 2.5}}}
TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4", "tool_call_id": "abcdefghi"},
]
SCHEMA = {"type": "object", "properties": {"a": {"type": "number", "description": "é <b>"}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": SCHEMA}}
]
CONVERSATIONS = [
    {"messages": messages, "add_generation_prompt": prompt, "kwargs": kwargs}
    for messages in [
        [USER],
        [SYSTEM, USER],
        [USER, ANSWER],
        [SYSTEM, USER, ANSWER, USER],
        [USER, USER],
        [SYSTEM, USER, *TOOL_TURNS, ANSWER, USER],
    ]
    for prompt in [False, True]
    for kwargs in [{}, {"tools": TOOLS}, {"enable_thinking": False, "date_string": "1 May"}]
]


def compare(folder, source, **tokens):
    for request, reply in zip(CONVERSATIONS, drive("chat", CONVERSATIONS, folder), strict=True):
        try:
            assert reply == {"text": render(source, request, **tokens)}, request
        except jinja2.TemplateError as error:
            assert str(error) in reply["error"], request


@pytest.mark.hub
@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "meta-llama/Llama-2-7b-chat-hf",
        "meta-llama/Llama-3.1-8B-Instruct",
        "microsoft/Phi-3-mini-4k-instruct",
        "mistralai/Mistral-7B-Instruct-v0.3",
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen3-0.6B",
    ],
)
def test_published_template(model):
    folder = published(model, "tokenizer_config.json")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    tokens = {key: config[key] for key in ["bos_token", "eos_token"] if config.get(key)}
    texts = {k: v["content"] if isinstance(v, dict) else v for k, v in tokens.items()}
    compare(folder, config["chat_template"], **texts)


def ask(folder, config=None, **request):
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    [reply] = drive("chat", [{"messages": [USER], **request}], folder)
    return reply.get("error") or reply["text"]


def test_order_of_sources(tmp_path):
    named = [{"name": "rag", "template": "other"}, {"name": "default", "template": "named"}]
    assert "no chat template; give one with --chat-template" in ask(tmp_path)
    assert 'no chat template named "default"' in ask(tmp_path, {"chat_template": named[:1]})
    assert ask(tmp_path, {"chat_template": named}) == "named"
    assert ask(tmp_path, {"chat_template": "config"}) == "config"
    (tmp_path / "chat_template.jinja").write_text("file\n")
    assert ask(tmp_path) == "file"
    (tmp_path / "mine.jinja").write_text("mine")
    assert ask(tmp_path, template=str(tmp_path / "mine.jinja")) == "mine"
    assert ask(tmp_path, template="{{ 'inline' }}") == "inline"
    assert "cannot read typo.jinja" in ask(tmp_path, template="typo.jinja")
    (tmp_path / "chat_template.jinja").write_bytes(b"a\xff")
    assert "not valid UTF-8 at byte 1" in ask(tmp_path)


def test_byte_order_mark_stays_out_of_the_prompt(tmp_path):
    config = json.dumps({"chat_template": "config"})
    (tmp_path / "tokenizer_config.json").write_text(config, encoding="utf-8-sig")
    assert ask(tmp_path) == "config"
    (tmp_path / "chat_template.jinja").write_text("file\r\n", encoding="utf-8-sig")
    assert ask(tmp_path) == "file"


@pytest.mark.parametrize("wrapped", ["{{ messages }}", {"chat_template": "{{ messages }}"}])
def test_template_inside_json_is_refused(tmp_path, wrapped):
    assert "it is JSON" in ask(tmp_path, template=json.dumps(wrapped))


def test_special_tokens_are_variables(tmp_path):
    config = {
        "chat_template": "{{ bos_token, eos_token, pad_token is defined, image_token }}",
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "pad_token": None,
        "extra_special_tokens": {"image_token": "<i>"},
    }
    assert ask(tmp_path, config) == "('<s>', '</s>', False, '<i>')"
    assert ask(tmp_path, kwargs={"bos_token": ""}) == "('', '</s>', False, '<i>')"


def test_null_fields_go_and_reasoning_is_aliased(tmp_path):
    message = {"role": "assistant", "tool_calls": None, "reasoning": "hm"}
    want = {"thinking": "hm", "role": "assistant", "reasoning": "hm", "reasoning_content": "hm"}
    assert ask(tmp_path, template="{{ messages[0] }}", messages=[message]) == str(want)


CONTINUED = {
    "space kept": ("m.content", "It is ", "[Hi][It is "),
    "space trimmed": ("m.content | trim", "It is ", "[Hi][It is"),
    "empty": ("m.content", "", "[Hi]["),
    "same as the closer": ("m.content", "]", "[Hi][]"),
    "parts": (
        "m.content if m.content is string else m.content | join(attribute='text')",
        [{"text": "a"}, {"text": "b"}, {"type": "image"}],
        "[Hi][ab",
    ),
    "dropped": ("m.content[:2]", "It is", "drops or changes the last message"),
    "no text": ("m.content", None, "needs text in the last message"),
}


@pytest.mark.parametrize(("expression", "content", "want"), CONTINUED.values(), ids=CONTINUED)
def test_continue_final_message(tmp_path, expression, content, want):
    got = ask(
        tmp_path,
        template="{% for m in messages %}[{{ " + expression + " }}]{% endfor %}",
        messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}],
        continue_final_message=True,
    )
    assert got == want if want.startswith("[") else want in got


BAD_REQUESTS = {
    "no messages": ({"messages": []}, "at least one message"),
    "message as a string": ({"messages": [USER, "hi"]}, "messages[1] must be an object"),
    "kwargs as a list": ({"kwargs": [1]}, "must be an object"),
    "kwargs set messages": ({"kwargs": {"messages": []}}, "cannot set messages"),
    "both flags": ({"add_generation_prompt": True, "continue_final_message": True}, "to be false"),
    "deep data": ({"kwargs": {"a": json.loads("[" * 300 + "]" * 300)}}, "nests deeper"),
}


@pytest.mark.parametrize(("fields", "message"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_bad_request(tmp_path, fields, message):
    assert message in ask(tmp_path, template="{{ 1 }}", **fields)


def test_a_processors_file_is_the_last_resort(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert drive("chat", [{"messages": [USER]}], tmp_path) == [{"text": "processor"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "tokenizer"}))
    assert drive("chat", [{"messages": [USER]}], tmp_path) == [{"text": "tokenizer"}]


def test_gpt_osss_own_template_runs_only_when_it_is_named(tmp_path):
    path = tmp_path / "chat_template.jinja"
    path.write_text("<|start|>system<|message|># Valid channels")
    requests = [{"messages": [USER]}, {"messages": [USER], "template": str(path)}]
    ours, own = drive("chat", requests, tmp_path)
    assert USER["content"] in ours["text"] and own["text"] == path.read_text()
