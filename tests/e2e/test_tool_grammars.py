"""Calls that a grammar holds, in each format. The models are random, so that the grammar alone
makes the replies, and the jsonschema library judges them."""

import json
from typing import NamedTuple

import checkpoints
import jsonschema
import pytest
import tokenizers

SEEDS = range(8)
FIRST_ADDED = 258
EOS = FIRST_ADDED - 1


class Family(NamedTuple):
    signs: str  # by which the template is known
    markers: list[str]  # the tokenizer's special tokens
    words: tuple[str, ...] = ()  # other tokens, so that chance can end a text
    start: str = ""  # of a reply, in the prompt


THINK = ["<think>", "</think>"]
CALL = ["<tool_call>", "</tool_call>"]
HERMES = '<think> <tool_call> "arguments"'
CLOSERS = ("</think>", "\n</think>", "<channel|>", "<|end|>")  # of reasoning
FAMILIES = {
    "hermes": Family(HERMES, THINK + CALL),
    "hermes, reasoning opened": Family(HERMES, THINK + CALL, start="<think>\n"),
    "hermes, markers spelt out": Family(HERMES, [], ("\n</think>", "\n<tool_call>"), "<think>\n"),
    "qwen xml": Family("<function= <parameter=", CALL, ("\n</parameter>",)),
    "llama": Family('<|start_header_id|> "parameters": ', ["<|python_tag|>"], ('{"name": "',)),
    "mistral": Family("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "mistral v13": Family(
        "[TOOL_CALLS] [ARGS] [THINK]", ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
    ),
    "gemma": Family(
        "<|channel> <|tool_call>",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        start="<|channel>thought\n",
    ),
    "harmony": Family(
        "<|channel|>", ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
    ),
}

BOOKING = {
    "type": "object",
    "$defs": {
        "Seat": {
            "type": "object",
            "properties": {"row": {"type": "integer", "minimum": 1, "maximum": 30}},
            "required": ["row"],
            "additionalProperties": False,
        }
    },
    "properties": {
        "window": {"type": "boolean"},
        "note": {"type": "string", "description": "Any text"},
        "class": {"enum": ["first", "2", "a b"]},
        "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
        "via": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "seats": {"type": "array", "items": {"$ref": "#/$defs/Seat"}, "maxItems": 2},
    },
    "required": ["note", "class", "code"],
    "additionalProperties": False,
}
SCHEMAS = {"book": BOOKING, "book_nothing": {"type": "object", "maxProperties": 0}}
ANSWER = BOOKING["$defs"]["Seat"]
FORMAT = {"type": "json_schema", "json_schema": {"name": "seat", "schema": ANSWER}}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def write_model(family, folder):
    added = [*family.markers, *family.words]
    variant = checkpoints.Variant(
        layers=1, hidden=64, heads=2, ffn=128, vocab=FIRST_ADDED + len(added), positions=2048
    )
    checkpoints.write(variant, folder, tokenizer=False)
    config = checkpoints.make_config(variant) | {"eos_token_id": EOS}
    checkpoints.write_json(folder / "config.json", config)
    checkpoints.write_tokenizer(folder, FIRST_ADDED)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [
        like | {"id": FIRST_ADDED + i, "content": text, "special": text in family.markers}
        for i, text in enumerate(added)
    ]
    checkpoints.write_json(folder / "tokenizer.json", tokenizer)
    (folder / "chat_template.jinja").write_text(
        "{# " + family.signs + " #}{{ tools | length }}{{ messages[0].content }}" + family.start
    )
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def run(request, lockstep, tmp_path_factory):
    """Runs each of some requests with all SEEDS, with a bias for whatever ends something."""
    family = FAMILIES[request.param]
    model = write_model(family, tmp_path_factory.mktemp("tools"))
    added = range(FIRST_ADDED, FIRST_ADDED + len(family.markers) + len(family.words))
    bias = dict.fromkeys([*added, *b'"}]_'], 5) | {EOS: 6}
    bias |= dict.fromkeys(added[len(family.markers) :], 7)
    common = {"max_tokens": 1500, "logit_bias": bias, "temperature": 1.5}
    chats = [{"messages": [{"role": "user", "content": str(n)}], "seed": n} for n in SEEDS]

    def generate(*requests, flags=()):
        lines = [common | chat | fields for fields in requests for chat in chats]
        results = lockstep.generate(model, lines, *flags, status=None)
        return [results[at : at + len(SEEDS)] for at in range(0, len(lines), len(SEEDS))]

    generate.family = request.param
    texts = [*family.markers, *family.words]
    generate.closers = [FIRST_ADDED + i for i, text in enumerate(texts) if text in CLOSERS]
    return generate


def checked_calls(result, schemas=SCHEMAS):
    """The names of its calls, whose arguments are all valid."""
    assert result.get("finish_reason") in ("stop", "tool_calls"), result
    functions = [call["function"] for call in result.get("tool_calls", [])]
    for function in functions:
        jsonschema.validate(json.loads(function["arguments"]), schemas[function["name"]])
    return [function["name"] for function in functions]


def test_forced_and_strict_calls_are_valid(run):
    tools = [tool("book", BOOKING), tool("book_nothing")]
    strict = {"tools": [tool("book", BOOKING, strict=True), tool("book_nothing", strict=True)]}
    required, *named, free, typed = run(
        {"tools": tools, "tool_choice": "required"},
        *({"tools": tools, "tool_choice": {"function": {"name": name}}} for name in SCHEMAS),
        strict | {"min_tokens": 40},
        strict | {"response_format": FORMAT},
    )
    for result in required:
        assert checked_calls(result) and result["text"] == "", result
    for name, results in zip(SCHEMAS, named, strict=True):
        for result in results:
            assert (checked_calls(result), result["finish_reason"]) == ([name], "stop")
    for results in free, typed:
        assert sum(len(checked_calls(result)) for result in results) > 0


def test_the_model_may_still_answer(run):
    # These letters start Harmony's channel "final", and the answer {"row": ...
    answering = {
        "tools": [tool("book", BOOKING, strict=True)],
        "logit_bias": dict.fromkeys([*b"f{r", *run.closers, EOS], 30),
        "frequency_penalty": 2,
    }
    free, *typed = run(
        answering,
        answering | {"response_format": FORMAT},
        answering | {"response_format": FORMAT, "tool_choice": "none"},
    )
    assert not any(checked_calls(result) for result in free)
    assert any(result["text"] for result in free)
    for result in typed[0] + typed[1]:
        jsonschema.validate(json.loads(result["text"]), ANSWER)


def test_an_answer_may_start_as_llamas_calls_do(lockstep, tmp_path):
    person = {
        "properties": {"name": {"enum": ["bob"]}, "age": {"const": 3}},
        "required": ["name", "age"],
        "additionalProperties": False,
        "type": "object",
    }
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [tool("book", strict=True)],
        "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": person}},
        "temperature": 0,
    }
    common = {FIRST_ADDED + 1: 100, EOS: 100, ord("}"): 60}  # {"name": " is one token.
    answer, call = lockstep.generate(
        write_model(FAMILIES["llama"], tmp_path),
        [request | {"logit_bias": common | {ord(letter): 50}} for letter in "bo"],
    )
    assert json.loads(answer["text"]) == {"name": "bob", "age": 3}
    assert checked_calls(call, {"book": {"maxProperties": 0}}) == ["book"]


def test_a_budget_ends_the_reasoning(run):
    never_stop = {"logit_bias": {ord("a"): 100}, "max_tokens": 40}
    forced = {"tools": [tool("book_nothing")], "tool_choice": "required"}
    requests = [never_stop | forced | {"thinking_token_budget": budget} for budget in range(3)]
    for budget, results in enumerate(run(*requests)):
        for result in results:
            if "spelt out" in run.family:
                assert "needs a model with a token for </think>" in result["error"]
            elif run.family in ("hermes, reasoning opened", "gemma", "harmony"):
                assert result.get("reasoning", "") == "a" * budget, result
            else:
                assert len(result.get("reasoning", "")) <= budget, result


@pytest.mark.parametrize("fields", [{}, {"skip_special_tokens": False}])
def test_stop_strings_pass_over_the_name_of_gemmas_channel(lockstep, tmp_path, fields):
    model = write_model(FAMILIES["gemma"]._replace(start=""), tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool("book")], **fields}
    chat["stop"] = ["\n", "ought"]
    cases = {
        "<|channel>thought\n<channel|>Yes\nNo": ("", "Yes"),
        "<|channel>thought\nI thought": ("I th", ""),
        "<|channel>thought\n\nMore": ("", ""),
        "A<|channel>thought\n<channel|> thought": ("", "A th"),
        "<|channel>Hm\nMore": ("Hm", ""),
    }
    requests = [chat | {"output_prefix": tokenizer.encode(text).ids} for text in cases]
    results = lockstep.generate(model, requests)
    assert [(r.get("reasoning", ""), r["text"]) for r in results] == list(cases.values())


def test_a_strict_level_holds_calls_that_did_not_ask(run):
    request = {"tools": [tool("book", BOOKING)], "max_tokens": 200}
    (results,) = run(request, flags=["--tool-strict-level", "function"])
    ended = [result for result in results if result["finish_reason"] != "length"]
    names = {name for r in ended for name in checked_calls(r, {"book": {"type": "object"}})}
    assert names == {"book"}


def test_what_would_not_be_enforced_is_refused(run):
    unique = {"properties": {"l": {"type": "array", "uniqueItems": True}}}
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    (inner, *_), (outer, *_) = run(
        {"tools": [tool("f", unique, strict=True)], "max_tokens": 1},
        {"tools": [tool("f", either, strict=True)], "max_tokens": 1},
    )
    assert "uniqueItems" in inner["error"]
    assert ("anyOf" in outer.get("error", "")) == (run.family in ("qwen xml", "gemma"))


def forced_arguments(lockstep, folder, family, cases):
    """Each case is a schema, and a call that the grammar must take."""
    model = write_model(FAMILIES[family], folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {EOS: 100}}
    requests = [
        chat
        | {"tools": [tool("f", schema)], "tool_choice": "required", "max_tokens": 300}
        | {"output_prefix": tokenizer.encode(text).ids}
        for schema, text in cases
    ]
    results = lockstep.generate(model, requests)
    return [json.loads(result["tool_calls"][0]["function"]["arguments"]) for result in results]


def gemma_call(arguments):
    return "<channel|><|tool_call>call:f{" + arguments.replace("'", '<|"|>') + "}<tool_call|>"


def test_gemma_writes_parameters_in_its_templates_order(lockstep, tmp_path):
    schema = {"properties": {key: {"type": "integer"} for key in "cBa"}}
    cases = [(schema, gemma_call("a:1,B:2,c:3"))]
    assert forced_arguments(lockstep, tmp_path, "gemma", cases) == [{"a": 1, "B": 2, "c": 3}]


def xml_call(**arguments):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


@pytest.mark.parametrize("family", ["qwen xml", "gemma"])
def test_a_forced_call_may_choose_the_names_of_a_map(lockstep, tmp_path, family):
    schemas = [{"additionalProperties": {"type": kind}} for kind in ("integer", "string")] + [{}]
    calls = [xml_call(a=1, b=2)] * 3
    if family == "gemma":
        calls = map(gemma_call, ["a:1,b:2", "a:'1',b:'2'", "a:'1',b:'2'"])
    got = forced_arguments(lockstep, tmp_path, family, zip(schemas, calls, strict=True))
    assert got == [{"a": 1, "b": 2}, {"a": "1", "b": "2"}, {"a": "1", "b": "2"}]


def test_annotations_leave_a_string_without_quotes(lockstep, tmp_path):
    text = {"type": "string", "example": "a", "writeOnly": True, "x-order": 1}
    cases = [({"properties": {"s": text}, "x-origin": "OpenAPI"}, xml_call(s="Oslo"))]
    assert forced_arguments(lockstep, tmp_path, "qwen xml", cases) == [{"s": "Oslo"}]
