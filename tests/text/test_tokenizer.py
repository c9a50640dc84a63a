"""The tokenizer against the tokenizers library."""

import functools
import json
import random
import unicodedata

import pytest
from text_drivers import Refused, drive, published
from text_samples import strings
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")
QWEN35_WORDS = QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)
BLOOM_WORDS = r" ?[^(\s|[.,!?…。，、।۔،])]+"
O200K_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def add_tokens(tokenizer):
    tokenizer.add_special_tokens(
        ["<s>", "</s>", AddedToken("<|end|>", rstrip=True), AddedToken("<mask>", lstrip=True)]
    )
    tokenizer.add_tokens(
        [
            AddedToken("<tool>", normalized=False),
            AddedToken("<tool>call", normalized=False),
            AddedToken("[both]", lstrip=True, rstrip=True, normalized=False),
            AddedToken("brown fox", normalized=True),
            AddedToken("ump", single_word=True),
            AddedToken("naïve字", normalized=True),
            AddedToken("\t\t", normalized=False),
        ]
    )
    return tokenizer


def bos_first(tokenizer, single="<s> $A"):
    specials = [(name, tokenizer.token_to_id(name)) for name in ["<s>", "</s>"]]
    return processors.TemplateProcessing(single=single, special_tokens=specials)


@functools.cache
def trained(byte_level):
    """A vocabulary and its merges."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(LLAMA3_WORDS), "isolated"), BYTES])
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:  # As SentencePiece does, keep runs of spaces and leave rare characters to bytes.
        tokenizer.normalizer = norm.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre.Split(Regex("▁*[^▁]*"), "isolated")
        reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        options = {"special_tokens": reserved, "limit_alphabet": 150}
    trainer = trainers.BpeTrainer(vocab_size=2500, show_progress=False, **options)
    corpus = [text.replace("\0", "") for text in strings(0, 2000, exotic=False)]
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def llama2(metaspace=None, decoder=None, **model):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, **model}
    tokenizer = Tokenizer(models.BPE(*trained(False), **options))
    if metaspace:
        tokenizer.pre_tokenizer = pre.Metaspace(**metaspace)
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    tokenizer.decoder = decoder or decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = bos_first(tokenizer)
    return add_tokens(tokenizer)


def llama3(*splits, normalizer=None, single="<s> $A"):
    vocab, merges = trained(True)
    # Without its last merges, only ignore_merges reaches the last tokens.
    tokenizer = Tokenizer(models.BPE(vocab, merges[:-500], ignore_merges=True))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(
        list(splits) or [pre.Split(Regex(LLAMA3_WORDS), "isolated"), BYTES]
    )
    tokenizer.decoder = decoders.ByteLevel()
    add_tokens(tokenizer)
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), bos_first(tokenizer, single)]
    )
    return tokenizer


def byte_level(words, normalizer=None):
    """As Qwen and BLOOM: all merges, and nothing added around a text."""
    tokenizer = Tokenizer(models.BPE(*trained(True)))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(words), "isolated"), BYTES])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    return add_tokens(tokenizer)


def with_chat_marks(tokenizer, **strip):
    marks = ["</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(mark, normalized=False, **strip) for mark in marks])
    return tokenizer


def gemma():
    """No space is put before a text, and nothing splits it."""
    pieces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer = llama2(decoder=decoders.Sequence(pieces))
    tokenizer.normalizer = norm.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    runs = [text * length for text in "▁\n\t" for length in range(2, 10)]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def without_decoder():
    tokenizer = llama2()
    tokenizer.decoder = None
    return tokenizer


MAIN = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama2 normalizer": llama2,
    "llama2 metaspace": lambda: llama2({"prepend_scheme": "first", "split": False}),  # and Mistral
    "llama3": llama3,
}
FAMILIES = {
    "qwen": lambda: byte_level(QWEN_WORDS, norm.NFC()),
    "qwen3.5": lambda: byte_level(QWEN35_WORDS, norm.NFC()),
    "gpt-oss": lambda: llama3(pre.Split(Regex(O200K_WORDS), "isolated"), BYTES, single="$A"),
    "gemma": gemma,
    "bloom": lambda: byte_level(BLOOM_WORDS),
    "phi3 mini": lambda: with_chat_marks(llama2(), rstrip=True),
    "phi4": lambda: with_chat_marks(
        llama3(pre.Split(Regex(LLAMA3_WORDS), "removed", invert=True), BYTES),
        lstrip=True,
        rstrip=True,
    ),
    "phi4 mini": lambda: with_chat_marks(
        llama3(pre.Split(Regex(O200K_WORDS), "removed", invert=True), BYTES), rstrip=True
    ),
}
VARIANTS = {
    **{
        f"metaspace {scheme}": lambda scheme=scheme: llama2(
            {"prepend_scheme": scheme}, decoders.Metaspace(prepend_scheme=scheme)
        )
        for scheme in ["always", "first", "never"]
    },
    **{
        f"split {behavior}{' inverted' * invert}": lambda b=behavior, i=invert: llama3(
            pre.Split(Regex(r"[aeiou]|\s"), b, i), BYTES
        )
        for behavior in ["removed", "merged_with_previous", "merged_with_next", "contiguous"]
        for invert in [False, True]
    },
    **{
        form: lambda form=form: llama3(normalizer=getattr(norm, form)())
        for form in ["NFC", "NFD", "NFKC", "NFKD"]
    },
    "fused unknowns": lambda: llama2(byte_fallback=False),
    "single unknowns": lambda: llama2(byte_fallback=False, fuse_unk=False),
    "dropped unknowns": lambda: llama2(byte_fallback=False, unk_token=None),
    "no decoder": without_decoder,
    "prefix space": lambda: llama3(pre.ByteLevel(add_prefix_space=True)),
    "runs of digits": lambda: llama3(pre.Digits(), pre.ByteLevel(add_prefix_space=True)),
    "literal split": lambda: llama3(pre.Split("e ", "isolated"), BYTES),
    "empty matches": lambda: llama3(pre.Split(Regex(r"(?=[a-f])|\d*$"), "isolated"), BYTES),
    "nested class": lambda: llama3(pre.Split(Regex(r" ?[^(\s|[.,!?。])]+"), "isolated"), BYTES),
    "regex replace": lambda: llama3(normalizer=norm.Replace(Regex(" {2,}"), " ")),
    "eos after": lambda: llama3(single="<s> <s> $A </s>"),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Maps a name to a folder, and the library's tokenizer for it."""

    @functools.cache
    def by_name(name):
        source = {**MAIN, **FAMILIES, **VARIANTS}[name]
        if isinstance(source, str):
            folder = published(source, "tokenizer.json", "tokenizer_config.json", "config.json")
        else:
            folder = tmp_path_factory.mktemp("tokenizer")
            source().save(str(folder / "tokenizer.json"))
        return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))

    return by_name


def compare(folder, reference, texts):
    requests = [
        {"text": text, "add_special": i % 2 == 0, "skip_special": i % 3 == 0}
        for i, text in enumerate(texts)
    ]
    for request, reply in zip(requests, drive("tokenizer", requests, folder), strict=True):
        ids = reference.encode(request["text"], add_special_tokens=request["add_special"]).ids
        text = reference.decode(ids, skip_special_tokens=request["skip_special"])
        same = [reply["ids"] == ids, reply["text"] == text, "".join(reply["deltas"]) == text]
        assert all(same), f"ids, text, stream equal: {same} for {ascii(request)[:500]}"


def added_tokens(reference):
    return [token.content for _, token in sorted(reference.get_added_tokens_decoder().items())]


def marked(*names):
    hub = pytest.mark.hub
    return [pytest.param(n, marks=[hub] if isinstance(MAIN[n], str) else []) for n in names]


@pytest.mark.parametrize("name", marked(*MAIN))
def test_ten_thousand_strings(load, name):
    folder, reference = load(name)
    compare(folder, reference, strings(1, 10_000, added_tokens(reference)))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(load, name):
    folder, reference = load(name)
    compare(folder, reference, strings(8, 2000, added_tokens(reference), exotic="qwen" not in name))


@pytest.mark.parametrize(
    ("kind", "single"), [("Gemma", "$A"), ("Gemma", "<s> $A"), ("Llama", "$A")]
)
def test_gemma_gets_the_bos_that_its_files_leave_out(tmp_path, kind, single):
    tokenizer = gemma()
    tokenizer.post_processor = bos_first(tokenizer, single)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": f"{kind}Tokenizer", "bos_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    requests = [{"text": text, "add_special": True} for text in ("a", "", "<s>a")]
    replies = drive("tokenizer", [*requests, {"text": "a"}], tmp_path)
    counts = [reply["ids"].count(tokenizer.token_to_id("<s>")) for reply in replies]
    assert counts == [kind == "Gemma", kind == "Gemma", 1 + ("<s>" in single), 0]


@pytest.mark.parametrize("name", VARIANTS)
def test_each_component(load, name):
    folder, reference = load(name)
    # The library's normal forms are those of Unicode 9: see docs/tokenizers.md.
    exotic = not name.startswith("NF")
    compare(folder, reference, strings(2, 500, added_tokens(reference), exotic))


@pytest.mark.slow
def test_every_character_is_classed_alike(tmp_path):
    """Removing one class of characters leaves a text that shows which they are."""
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2E000, 0x33500)]
    text = "".join(map(chr, codes))
    for name in [r"\p{L}", r"\p{Lu}", r"\p{Ll}", r"\p{M}", r"\p{N}", r"\p{P}", r"\p{S}", r"\s"]:
        split = pre.Split(Regex(name + "+"), "removed", invert=True)
        llama3(split, BYTES).save(str(tmp_path / "tokenizer.json"))
        [reply] = drive("tokenizer", [{"text": text, "skip_special": True}], tmp_path)
        want = "".join(word for word, _ in split.pre_tokenize_str(text))
        assert set(reply["text"]) ^ set(want) == set(), name


@pytest.mark.parametrize("name", ["NFC", "NFKD"])
def test_every_character_is_normalized_alike(load, name):
    """Each stands between two marks, which shows its combining class."""
    folder, reference = load(name)
    codes = [c for c in range(0x80, 0x20000) if unicodedata.category(chr(c)) not in ("Cn", "Cs")]
    texts = [f"a\u0345{chr(c)}\u0334" for c in codes] + ["\U00011935\U00011930"]
    [reply] = drive("tokenizer", [{"text": "".join(texts), "skip_special": True}], folder)
    assert reply["text"].split("a") == reference.normalizer.normalize_str("".join(texts)).split("a")


@pytest.mark.parametrize("name", ["llama2 normalizer", "llama3", "NFC"])
def test_long_runs(load, name):
    """Past PCRE2's default stack, and sizes at which a quadratic step would time out."""
    runs = ["a", " ", " \n", "\u3000", "7", "\u0301\u0323", "\t\t "]
    compare(*load(name), ["x" + run * (100_000 // len(run)) + "x" for run in runs])


def test_pattern_that_needs_a_deep_stack(tmp_path):
    reference = llama3(pre.Split(Regex("(?:ab|c)+"), "isolated"), BYTES)
    reference.save(str(tmp_path / "tokenizer.json"))
    compare(tmp_path, reference, ["abc" * 30_000])


def test_pattern_that_explodes_is_an_error(tmp_path):
    llama3(pre.Split(Regex("(a+)+$"), "isolated"), BYTES).save(str(tmp_path / "tokenizer.json"))
    bad, good = drive("tokenizer", [{"text": "a" * 60 + "!"}, {"text": "b"}], tmp_path)
    assert "gave up" in bad["error"]
    assert good["text"] == "b"


@pytest.mark.parametrize("name", marked("gpt2", "llama3"))
def test_random_ids_decode_alike(load, name):
    """Broken characters, and ids in the padding past the tokenizer's end."""
    folder, reference = load(name)
    rng, size = random.Random(3), reference.get_vocab_size()
    rows = [[rng.randrange(rng.choice([256, size + 200])) for _ in range(12)] for _ in range(2000)]
    replies = drive("tokenizer", [{"ids": ids} for ids in rows], folder)
    for ids, reply in zip(rows, replies, strict=True):
        assert reply["text"] == "".join(reply["deltas"]) == reference.decode(ids, False)
        assert reply["size"] == size


@pytest.mark.parametrize("name", ["llama2 normalizer", "metaspace always", "llama3"])
def test_prompt_and_continuation_join_to_the_whole(load, name):
    folder, reference = load(name)
    rng, requests, wanted = random.Random(4), [], []
    for text in strings(4, 1000, added_tokens(reference)):
        ids = reference.encode(text).ids
        cut = rng.randint(0, len(ids))
        whole, prompt = reference.decode(ids), reference.decode(ids[:cut])
        if not prompt.endswith("\ufffd"):
            requests.append({"ids": ids, "prompt": cut, "skip_special": True})
            wanted.append(whole[len(prompt) :])
    assert ["".join(reply["deltas"]) for reply in drive("tokenizer", requests, folder)] == wanted


def naive_stream(pieces, stop, include_stop, min_tokens):
    """The deltas and the stop string's index, by searching the whole text after each token."""
    text, deltas = "", []
    for count, piece in enumerate(pieces, 1):
        old, given = len(text), len("".join(deltas))
        text += piece
        for index, string in enumerate(stop):
            at = text.find(string, max(0, old - len(string) + 1))
            if at >= 0 and count > min_tokens:
                return [*deltas, text[given : at + len(string) * include_stop], ""], index
        held = max(n for s in stop for n in range(len(s)) if text.endswith(s[:n]))
        deltas.append(text[given : len(text) - held * (not include_stop)])
    return [*deltas, text[len("".join(deltas)) :]], -1


def test_stop_strings_against_a_naive_search(tmp_path):
    vocab = ["a", "b", "é", "ab", "ba", "aab", "béa"]
    reference = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocab)}, []))
    reference.decoder = decoders.Fuse()
    reference.save(str(tmp_path / "tokenizer.json"))
    rng = random.Random(5)
    requests = [
        {
            "ids": rng.choices(range(len(vocab)), k=10),
            "stop": ["".join(rng.choices("aabé", k=rng.randint(1, 6))) for _ in range(1 + i % 3)],
            "include_stop": rng.random() < 0.3,
            "min_tokens": rng.choice([0, 0, 1, 4]),
        }
        for i in range(3000)
    ]
    for request, reply in zip(requests, drive("tokenizer", requests, tmp_path), strict=True):
        options = {key: value for key, value in request.items() if key != "ids"}
        want = naive_stream([vocab[i] for i in request["ids"]], **options)
        assert (reply["deltas"], reply["stop"]) == want, request


def write(folder, reference, edit=lambda root: None, **files):
    root = json.loads(reference.to_str())
    edit(root)
    for name, content in {"tokenizer": root, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize("form", [list, " ".join], ids=["pairs", "strings"])
def test_merges_as_pairs_or_strings(tmp_path, form):
    def edit(root):
        root["model"]["merges"] = [form(merge) for merge in root["model"]["merges"]]

    write(tmp_path, llama3(), edit)
    compare(tmp_path, llama3(), strings(6, 200))


@pytest.mark.parametrize("name", ["llama2 normalizer", "llama2 metaspace", "metaspace always"])
def test_word_beside_an_added_token(load, name):
    gaps = ["", " ", "  "]
    tokens = ["<tool>", "brown fox", "<s>", "[both]"]
    compare(*load(name), [f"the{a}{t}{b}quick" for t in tokens for a in gaps for b in gaps])


def test_bos_is_not_doubled_for_a_rendered_template(load):
    folder, reference = load("llama3")
    requests = [{"text": "<s>hi", "add_special": add} for add in [False, True]]
    counts = [
        r["ids"].count(reference.token_to_id("<s>")) for r in drive("tokenizer", requests, folder)
    ]
    assert counts == [1, 2]


SETTINGS = {
    "none": ({}, None),
    "strings": ({"tokenizer_config": {"bos_token": "<s>", "eos_token": "<|end|>"}}, "<|end|>"),
    "object": ({"tokenizer_config": {"eos_token": {"content": "</s>"}}}, "</s>"),
    "class": ({"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast"}}, "</s>"),
    "null beats the class": (
        {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "eos_token": None}},
        None,
    ),
    "old map": (
        {"tokenizer_config": {"eos_token": "<s>"}, "special_tokens_map": {"eos_token": "</s>"}},
        "</s>",
    ),
    "outdated map": (
        {
            "tokenizer_config": {"eos_token": "<s>", "added_tokens_decoder": {}},
            "special_tokens_map": {"eos_token": "</s>"},
        },
        "<s>",
    ),
    "31 digits": ({"tokenizer_config": {"model_max_length": 10**30}}, None),
}


@pytest.mark.parametrize(("files", "eos"), SETTINGS.values(), ids=SETTINGS)
def test_eos(tmp_path, files, eos):
    reference = llama3()
    write(tmp_path, reference, **files)
    [reply] = drive("tokenizer", [{}], tmp_path)
    assert reply["eos"] == (reference.token_to_id(eos) if eos else -1)


def test_config_adds_and_changes_tokens(tmp_path):
    reference = llama3()
    size = reference.get_vocab_size()
    numbered = {
        size + 1: {"content": "<second>", "special": True},
        size: {"content": "<first>", "lstrip": True},
        reference.token_to_id("<tool>"): {"content": "<tool>", "rstrip": True, "normalized": False},
    }
    config = {
        "added_tokens_decoder": numbered,
        "pad_token": "<pad>",
        "additional_special_tokens": ["<more>", "<s>"],
    }
    write(tmp_path, reference, tokenizer_config=config)
    reference.add_tokens([AddedToken(**token) for _, token in sorted(numbered.items())])
    reference.add_special_tokens(["<pad>", "<more>"])
    compare(tmp_path, reference, strings(7, 500, added_tokens(reference)))


def split_at(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


DAMAGE = {
    "unigram": ("model.type", "Unigram", "model: Unigram is not supported"),
    "no model": ("model", None, 'needs an object "vocab"'),
    "dropout": ("model.dropout", 0.1, "dropout is not supported"),
    "suffix": ("model.end_of_word_suffix", "</w>", "end_of_word_suffix is not supported"),
    "negative id": ("model.vocab.a", -1, 'the id of "a"'),
    "huge id": ("model.vocab.a", 2**40, 'the id of "a"'),
    "shared id": ("model.vocab.a", 0, "two tokens have the id 0"),
    "merge of three": ("model.merges", [["a", "b", "c"]], "merge 1 is neither"),
    "merge as object": ("model.merges", [{"a": "b"}], "merge 1 is neither"),
    "merge without space": ("model.merges", ["ab"], "merge 1 is neither"),
    "merge of strangers": ("model.merges", ["字 a"], '"vocab" lacks'),
    "normalizer": ("normalizer", {"type": "Precompiled"}, "normalizer: Precompiled is not"),
    "typeless": ("normalizer", 3, 'no "type"'),
    "empty sequence": ("normalizer", {"type": "Sequence"}, '"normalizers"'),
    "long sequence": (
        "normalizer",
        {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 99},
        "more than 16",
    ),
    "pre-tokenizer": ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace is not supported"),
    "bad regex": ("pre_tokenizer", split_at("(a"), "bad regular expression"),
    "other dialect": ("pre_tokenizer", split_at(r"\h+"), r'"\h" in a regular expression'),
    "post-processor": ("post_processor", {"type": "BertProcessing"}, "BertProcessing is not"),
    "undefined bos": (
        "post_processor",
        {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "x"}}]},
        "does not define",
    ),
    "decoder": ("decoder", {"type": "WordPiece"}, "decoder: WordPiece is not supported"),
    "strip per token": ("decoder", {"type": "Strip"}, "Strip is not supported at this place"),
    "added token": ("added_tokens", [{"id": 5}], 'needs a "content"'),
}


@pytest.mark.parametrize(("path", "value", "message"), DAMAGE.values(), ids=DAMAGE)
def test_refusal_names_the_cause(tmp_path, path, value, message):
    def edit(root):
        *parents, key = path.split(".")
        functools.reduce(dict.get, parents, root)[key] = value

    write(tmp_path, llama3(), edit)
    with pytest.raises(Refused) as refusal:
        drive("tokenizer", [], tmp_path)
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_truncated_file_is_named(tmp_path, name):
    write(tmp_path, llama3(), tokenizer_config={"eos_token": "</s>"})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(Refused, match=f"{name} is damaged"):
        drive("tokenizer", [], tmp_path)
