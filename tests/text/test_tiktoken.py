"""Phi-3-small's tokenizer against the tiktoken library, on vocabularies that are made here."""

import base64
import json
import random

import pytest
import tiktoken
from text_drivers import Refused, drive
from text_samples import strings
from tiktoken_ext import openai_public

NAMED = {
    "endoftext": 100257,
    "fim_prefix": 100258,
    "fim_middle": 100259,
    "fim_suffix": 100260,
    "system": 100261,
    "user": 100262,
    "assistant": 100263,
    "end": 100266,
    "endofprompt": 100276,
}
DUMMY_IDS = [100264, 100265, 100256, *range(100267, 100276), *range(100277, 100352)]
SPECIALS = {f"<|{name}|>": number for name, number in NAMED.items()}
SPECIALS |= {f"<|dummy_id_{i}|>": number for i, number in enumerate(DUMMY_IDS)}
BYTES = [bytes([byte]) for byte in range(256)]


def lines(tokens):
    return [b"%s %d" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]


def write(folder, rows, newline=b"\n"):
    (folder / "cl100k_base.tiktoken").write_bytes(b"".join(row + newline for row in rows))


def make_tokens(texts, count):
    """Random stretches in random order. Unlike trained ones, these have tokens that no merge
    reaches, that several reach, and that rank before their own parts."""
    rng, tokens = random.Random(0), dict.fromkeys(BYTES)
    text = "".join(texts).encode()
    while len(tokens) < count:
        start = rng.randrange(len(text))
        tokens[text[start : start + rng.choice([2, 2, 3, 3, 4, 5, 8])]] = None
    return rng.sample(list(tokens), count)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def check(tokens, texts):
        # The library's own pattern, with our ranks in place of its download.
        ranks = {token: rank for rank, token in enumerate(tokens)}
        monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
        reference = tiktoken.Encoding(**openai_public.cl100k_base() | {"special_tokens": SPECIALS})
        write(tmp_path, lines(tokens))
        requests = [{"text": text, "add_special": True} for text in texts]
        for text, reply in zip(texts, drive("tokenizer", requests, tmp_path), strict=True):
            assert reply["ids"] == reference.encode(text, allowed_special="all"), ascii(text)[:500]
            assert reply["text"] == "".join(reply["deltas"]) == text

    return check


def test_five_thousand_strings(compare):
    tokens = make_tokens(strings(0, 2000, exotic=False), 6000)
    compare(tokens, [*strings(1, 5000, list(SPECIALS)[:12]), " ".join(SPECIALS)])


def test_equal_ranks_merge_from_the_left(compare):
    rng = random.Random(1)
    texts = ["".join(rng.choices("aab", k=rng.randint(1, 40))) for _ in range(1000)]
    compare(make_tokens(texts, 256 + 40), texts)


def test_long_runs(compare):
    runs = ["a", " ", " \n", "7", "!\n"]
    texts = [f"x{run * 20_000}{end}" for run in runs for end in ("", "x")]
    compare(make_tokens([text[-20:] for text in texts], 256 + 30), texts)


def test_special_tokens_and_line_ends(tmp_path):
    write(tmp_path, [*lines(BYTES), b""], b"\r\n")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi3small"}))
    [reply] = drive("tokenizer", [{"text": "<|user|>a<|end|>", "skip_special": True}], tmp_path)
    assert (reply["ids"], reply["text"]) == ([100262, ord("a"), 100266], "a")
    assert (reply["eos"], reply["size"]) == (100257, 100352)


DAMAGE = {
    "no id": (b"YWI=", "line 256: it must hold"),
    "empty token": (b" 300", "line 256: it must hold"),
    "not base64": (b"YW!= 300", "line 256: it must hold"),
    "cut short": (b"YWI 300", "line 256: it must hold"),
    "only padding": (b"==== 300", "line 256: it must hold"),
    "too long": (base64.b64encode(bytes(257)) + b" 300", "up to 256 bytes"),
    "a special's id": (b"YWI= 100256", "an id below 100256"),
    "negative id": (b"YWI= -1", "an id below 100256"),
    "token twice": (b"YQ== 300", "line 256: its token has an id already"),
    "id twice": (b"/w== 7", "two tokens have the id 7"),
    "a byte missing": (b"", "the byte 0xFF has no token"),
}


@pytest.mark.parametrize(("last_line", "message"), DAMAGE.values(), ids=DAMAGE)
def test_refusal_names_the_cause(tmp_path, last_line, message):
    write(tmp_path, [*lines(BYTES[:-1]), last_line])
    with pytest.raises(Refused, match="cl100k_base.tiktoken") as refusal:
        drive("tokenizer", [], tmp_path)
    assert message in str(refusal.value)
