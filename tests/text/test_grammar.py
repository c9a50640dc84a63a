"""Grammars against the jsonschema library and Python's re, and their limits."""

import json
import re

import jsonschema
import pytest
from text_drivers import drive
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "not": {"enum": ["é", None, 0.1]},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TREE = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "maxItems": 2}
PETS = {
    "oneOf": [{"$ref": f"#/$defs/{name}"} for name in ("Ada", "Bob")],
    "discriminator": {"propertyName": "name"},
    "$defs": {
        name: {"type": "object", "properties": {"name": {"const": name}}, "required": ["name"]}
        for name in ("Ada", "Bob")
    },
}
SCHEMAS = [
    PERSON,
    PETS,
    TREE,
    {"type": "number", "multipleOf": 0.25, "exclusiveMaximum": 2},
    {"type": "string", "pattern": "^[a-c]+€$"},
    {"type": "array", "items": {"type": "boolean"}, "uniqueItems": False},
    {"const": {"if": 0.1}},
    True,
]
INSTANCES = [
    {"name": "Ada", "age": 36},
    {"name": "Ada", "age": 121},
    {"name": "Adelaide", "age": 3},
    {"name": "字\n", "age": 0, "not": "é"},
    {"name": "", "age": 1, "not": 0.1},
    {"name": "Ada", "age": 36, "more": 1},
    {"name": "Ada"},
    {"if": 0.1},
    [[None], []],
    [None, None, None],
    [True, True],
    1.75,
    1.8,
    2,
    "cab€",
    "cad€",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(map(json.dumps, INSTANCES), trainer)
    tokenizer.add_special_tokens(["</s>", "<pad>"])
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("brown fox")])
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return path


def ask(folder, **request):
    return drive("grammar", [request], folder)[0]


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_schema_passes_what_jsonschema_does(folder, schema, indent):
    texts = [json.dumps(instance, indent=indent, ensure_ascii=False) for instance in INSTANCES]
    reply = ask(folder, schema=schema, texts=texts, walks=20)
    validator = jsonschema.Draft202012Validator(schema)
    assert reply["passed"] == [validator.is_valid(instance) for instance in INSTANCES]
    assert reply["samples"]
    for sample in reply["samples"]:
        validator.validate(json.loads(sample))


def test_a_regex_passes_what_re_does(folder):
    pattern, texts = r"(ab|é)+\d{2}", ["ab12", "éab00", "ab1", "12", "ab123", ""]
    reply = ask(folder, regex=pattern, texts=texts)
    assert reply["passed"] == [bool(re.fullmatch(pattern, text)) for text in texts]


def test_white_space_is_bounded(folder):
    texts = ["[" + " " * n + "]" for n in (0, 1, 32, 33)] + [" []", "[] "]
    assert ask(folder, schema=TREE, texts=texts)["passed"] == [True] * 3 + [False] * 3
    assert ask(folder, schema=TREE, compact=True, texts=texts[:2])["passed"] == [True, False]


def test_objects_can_be_closed(folder):
    request = {"schema": {"properties": {"a": {}}}, "texts": ['{"a":1}', '{"b":1}']}
    assert ask(folder, **request)["passed"] == [True, True]
    assert ask(folder, closed=True, **request)["passed"] == [True, False]


def test_markers_match_by_id_and_never_as_text(folder):
    think = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<think>")
    texts = ["<think>a", "<pad>a", "brown foxa"]
    assert ask(folder, regex=".*", texts=texts)["passed"] == [False, False, True]
    assert (
        ask(folder, lark=f'start: <[{think}]> "a"', texts=texts)["passed"] == [True] + [False] * 2
    )


def chain_of_refs(n):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(n)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{n}": {"type": "null"}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


DRAFT4 = "http://json-schema.org/draft-04/schema#"
LENIENT = {"x-guidance": {"lenient": True}, "format": "colour"}
CHAIN_OF_RULES = "".join(f"T{i}: T{i + 1}\n" for i in range(40000)) + 'T40000: "a"\nstart: T0'
REFUSALS = {
    "a keyword": ({"schema": {"items": {"uniqueItems": True}}}, "uniqueItems"),
    "one of a later draft": ({"schema": {"$schema": DRAFT4, "contains": {}}}, "contains"),
    "one in an odd place": ({"schema": {"$ref": "#/x/y", "x": {"y": {"not": {}}}}}, '"not"'),
    "a format": ({"schema": {"format": "colour"}}, "colour"),
    "leniency": ({"schema": LENIENT}, "x-guidance"),
    "an overlap": ({"schema": {"oneOf": [{"minimum": 1}, {"maximum": 5}]}}, "oneOf.*use anyOf"),
    "another document": ({"schema": {"$ref": "other.json"}}, "other.json"),
    "no instance": ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
    "only itself": ({"schema": {"$ref": "#"}}, "."),
    "depth": ({"schema": nested(100)}, "nested over 100"),
    "depth through $ref": ({"schema": chain_of_refs(5000)}, "too deeply"),
    "depth through rules": ({"lark": CHAIN_OF_RULES}, "too deeply"),
    "an endless recursion": ({"schema": {"const": -(2**63)}}, "stack"),
    "time or memory": ({"regex": "(?i)" + r"\w\pL" * 100_000}, "compiling it takes over"),
    "size": ({"regex": "a" * (2**20 + 1)}, "limit is 1048576"),
    "a broken regex": ({"regex": "(a"}, "unclosed group"),
}


@pytest.mark.parametrize(("grammar", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_its_cause_and_harms_nothing(folder, grammar, cause):
    refused, after = drive("grammar", [grammar, {"regex": "a", "texts": ["a"]}], folder)
    assert re.search(cause, refused["error"]), refused
    assert after["passed"] == [True]


def test_a_chain_of_refs_within_the_limit_works(folder):
    assert ask(folder, schema=chain_of_refs(200), texts=["[[]]", "[1]"])["passed"] == [True, False]
