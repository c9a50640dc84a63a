"""Structured output over HTTP, judged by the jsonschema library, pydantic and Python's re.

The model is seeded noise, so only the masks can make its answers valid.
"""

import json
import re

import jsonschema
import pydantic
import pytest
from api_server import CHAT, COMPLETIONS, HELLO, NAME

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
SUMS = 'start: term ("+" term)~0..2\nterm: /[0-9]/ | "(" /[a-c]/ ")"'
ASK = {"prompt": "a person", "max_tokens": 600, "seed": 1, "return_token_ids": True}


def choices(server, **fields):
    return server.post(COMPLETIONS, {**ASK, **fields}).json()["choices"]


def held(**outputs):
    return {"structured_outputs": outputs}


@pytest.mark.parametrize(
    "fields",
    [{"response_format": FORMAT}, held(json=SCHEMA), held(json=json.dumps(SCHEMA))],
    ids=["response_format", "json", "json as text"],
)
def test_every_choice_fits_the_schema(server, fields):
    answers = choices(server, n=4, **fields)
    assert len({answer["text"] for answer in answers}) == 4
    for answer in answers:
        assert answer["finish_reason"] == "stop"
        jsonschema.validate(json.loads(answer["text"]), SCHEMA)


TEXTS = {
    "regex": (held(regex=r"[a-c]{3}-\d"), r"[a-c]{3}-\d"),
    "choice": (held(choice=["a.b", "x|y", "ü\n"]), r"a\.b|x\|y|ü\n"),
    "lark": (held(grammar=SUMS), r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){0,2}"),
    "compact": (held(json={"const": [1, 2]}, disable_any_whitespace=True), r"\[1,2\]"),
    "min_tokens where it can hold": ({**held(regex="a{1,9}"), "min_tokens": 9}, "a{9}"),
    "min_tokens where it cannot": ({**held(regex="ab"), "min_tokens": 30}, "ab"),
    "ignore_eos": ({**held(regex="a{1,9}"), "ignore_eos": True}, "a{9}"),
}


@pytest.mark.parametrize(("fields", "pattern"), TEXTS.values(), ids=TEXTS)
def test_every_choice_fits_the_pattern(server, fields, pattern):
    for answer in choices(server, n=3, **fields):
        assert answer["finish_reason"] == "stop"
        assert re.fullmatch(pattern, answer["text"], re.DOTALL), answer["text"]


def test_the_sdk_parses_a_typed_answer(client):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)
        tame: bool

    reply = client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Pet, seed=2)
    assert isinstance(reply.choices[0].message.parsed, Pet)


def test_a_stream_has_the_same_text(server):
    body = {"messages": HELLO, "response_format": FORMAT, "seed": 3, "max_tokens": 600}
    whole = server.post(CHAT, body).json()["choices"][0]["message"]["content"]
    events = server.post(CHAT, {**body, "stream": True}).events()
    assert "".join(e["choices"][0]["delta"].get("content") or "" for e in events) == whole


def test_an_answer_that_is_cut_says_length(server, tokenizer):
    (whole,) = choices(server, response_format=FORMAT)
    colon = {"stop_token_ids": [tokenizer.token_to_id(":")], **held(regex="a:b")}
    cuts = [{"response_format": FORMAT, **cut} for cut in ({"max_tokens": 5}, {"stop": "age"})]
    for fields in cuts:
        (cut,) = choices(server, **fields)
        assert cut["finish_reason"] == "length"
        assert whole["text"].startswith(cut["text"])
    assert choices(server, **colon)[0]["finish_reason"] == "length"


def test_a_mask_acts_before_top_k_and_changes_no_raw_score(server):
    plain = {"max_tokens": 1, "logprobs": 5, "top_k": 1, "return_tokens_as_token_ids": True}
    (best,) = choices(server, **plain)[0]["logprobs"]["top_logprobs"]
    third, fourth = (int(name.removeprefix("token_id:")) for name in list(best)[2:4])
    (masked,) = choices(server, allowed_token_ids=[fourth, third], **plain)
    assert masked["token_ids"] == [third]
    assert masked["logprobs"]["top_logprobs"] == [best]


def test_a_mask_that_bars_nothing_drawn_changes_nothing(server):
    (plain,) = choices(server, max_tokens=20, top_k=0)
    (masked,) = choices(server, max_tokens=20, top_k=0, allowed_token_ids=plain["token_ids"])
    assert masked["token_ids"] == plain["token_ids"]


def test_bad_words_never_come(server, tokenizer):
    letters = [tokenizer.token_to_id(letter) for letter in "QZ"]
    assert tokenizer.encode("QZ", add_special_tokens=False).ids == letters
    two = {"allowed_token_ids": letters, "max_tokens": 12, "n": 8, "temperature": 1000}
    assert any("QZ" in answer["text"] for answer in choices(server, **two))
    texts = [answer["text"] for answer in choices(server, bad_words=["QZ"], **two)]
    assert all(re.fullmatch("Z*Q*", text) for text in texts), texts
    assert any("ZQ" in text for text in texts)


def test_constraints_that_leave_no_token_fail_only_their_request(server, tokenizer):
    fields = {**held(regex="ab"), "allowed_token_ids": [tokenizer.token_to_id("a")]}
    assert "exclude each other" in server.post(COMPLETIONS, {**ASK, **fields}).error(500)["message"]
    assert choices(server, **held(regex="ab"))[0]["text"] == "ab"


REFS = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(5000)}
REFUSALS = {
    "a keyword": (held(json={"items": {"uniqueItems": True}}), "uniqueItems"),
    "a chain of $refs": (
        held(json={"$ref": "#/$defs/d0", "$defs": {**REFS, "d5000": {}}}),
        "too deeply",
    ),
    "no schema": ({"response_format": {"type": "json_schema"}}, "schema is missing"),
    "another type": ({"response_format": {"type": "structural_tag"}}, "structural_tag"),
    "two kinds": (held(regex="a", choice=["a"]), "both regex and choice"),
    "two fields": ({"response_format": FORMAT, **held(regex="a")}, "not both"),
    "no kind": (held(), "one of json"),
    "an unknown member": (held(regex="a", structural_tag="{}"), "structural_tag"),
    "GBNF": (held(grammar='# a comment\nroot ::= "a"'), "GBNF"),
    "a broken regex": (held(regex="(a"), "unclosed group"),
    "a NUL": (held(regex="a\0"), "NUL"),
    "no choices": (held(choice=[]), "one or more"),
    "no allowed token": ({"allowed_token_ids": []}, "one or more"),
    "a token past the end": ({"allowed_token_ids": [2100]}, "2100"),
    "an empty word": ({"bad_words": [""]}, "1 to 256"),
}


@pytest.mark.parametrize(("fields", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_the_field_and_the_cause(server, fields, cause):
    error = server.post(COMPLETIONS, {**ASK, **fields}).error(400)
    assert error["param"] == list(fields)[-1]
    assert cause in error["message"]


def test_json_object_gives_an_object(server, tokenizer):
    brace = {tokenizer.token_to_id("}"): 100}
    (answer,) = choices(server, response_format={"type": "json_object"}, logit_bias=brace)
    assert isinstance(json.loads(answer["text"]), dict)
