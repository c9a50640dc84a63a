"""Every route and field, through the official client. `generate` gives the expected tokens."""

import itertools

import openai
import pytest
from api_server import CHAT, COMPLETIONS, HELLO, NAME

PROMPT = "once upon a time there was a server that always gave the same answer"
RENDERED = "<s>user\nhello</s><s>assistant\n"
EOS = 2099

# What the client has a parameter for. The rest goes in extra_body.
OFFICIAL = {
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "n", "stop", "seed", "user"),
    *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs", "echo"),
    *("prompt", "messages", "stream", "stream_options"),
}


def create(client, **fields):
    api = client.chat.completions if "messages" in fields else client.completions
    official = {name: value for name, value in fields.items() if name in OFFICIAL}
    extra = {name: value for name, value in fields.items() if name not in OFFICIAL}
    return api.create(model=NAME, **official, extra_body=extra)


def merge(whole, part):
    """Joins a chunk to what came before, as a client does."""
    for name, value in part.items():
        if isinstance(value, dict):
            merge(whole.setdefault(name, {}), value)
        elif isinstance(value, list) or name in ("text", "content"):
            whole[name] = whole[name] + value if name in whole else value
        elif value is not None:
            assert whole.setdefault(name, value) == value, name


def essence(reply):
    """A reply without nulls, and without what differs from one call to the next."""
    whole = {}
    for choice in reply.pop("choices"):
        if "message" in choice:
            choice["delta"] = choice.pop("message")
        merge(whole.setdefault("choices", {}).setdefault(choice["index"], {}), choice)
    merge(whole, {key: reply[key] for key in reply.keys() - {"id", "created", "object"}})
    whole.get("usage", {}).pop("prompt_tokens_details", None)
    return whole


def ask(client, **fields):
    """Asks plain and streamed, checks that they agree exactly, and returns the plain reply."""
    fields = {"seed": 7, "max_tokens": 12, "return_token_ids": True, **fields}
    plain = create(client, **fields)
    chunks = list(create(client, **fields, stream=True, stream_options={"include_usage": True}))
    joined = {}
    for chunk in chunks:
        assert not any(
            "finish_reason" in joined.get("choices", {}).get(c.index, {}) for c in chunk.choices
        )
        merge(joined, essence(chunk.to_dict(warnings=False)))
    assert joined == essence(plain.to_dict(warnings=False))
    assert len({(chunk.id, chunk.created, chunk.object) for chunk in chunks}) == 1
    return plain


SAMPLING = {
    "the model's defaults": {},
    "temperature": {"temperature": 1.7},
    "greedy": {"temperature": 0},
    "top_p": {"top_p": 0.3},
    "top_k": {"top_k": 2},
    "top_k off": {"top_k": -1, "temperature": 2},
    "min_p": {"min_p": 0.6},
    "repetition_penalty": {"repetition_penalty": 1.9, "logit_bias": {"97": 11}},
    "frequency_penalty": {"frequency_penalty": 2, "logit_bias": {"97": 11}},
    "presence_penalty": {"presence_penalty": 2, "logit_bias": {"97": 11}},
    "logit_bias": {"logit_bias": {"97": 11}},
    "negative seed": {"seed": -(2**63)},
    "n": {"n": 3},
    "EOS": {"logit_bias": {str(EOS): 100}},
    "min_tokens": {"logit_bias": {str(EOS): 100}, "min_tokens": 4},
    "ignore_eos": {"logit_bias": {str(EOS): 100}, "ignore_eos": True},
    "special tokens shown": {"logit_bias": {str(EOS - 1): 100}, "skip_special_tokens": False},
    "stop_token_ids": {"stop_token_ids": [97], "logit_bias": {"97": 100}, "min_tokens": 2},
    "stop": {"stop": "aaa", "logit_bias": {"97": 100}},
    "stop kept": {
        "stop": ["zz", "aaa"],
        "logit_bias": {"97": 100},
        "include_stop_str_in_output": True,
    },
    "priority and salt": {"priority": -3, "cache_salt": "tenant"},
}
INPUTS = {"completion": {"prompt": PROMPT}, "chat": {"messages": HELLO}}


@pytest.fixture(scope="module")
def batch(lockstep, model):
    requests = [
        {"id": f"{route} {case}", "seed": 7, "max_tokens": 12, **INPUTS[route], **SAMPLING[case]}
        for route, case in itertools.product(INPUTS, SAMPLING)
    ]
    results = lockstep.generate(model, requests)
    return {key: list(lines) for key, lines in itertools.groupby(results, lambda r: r["id"])}


@pytest.mark.parametrize("case", SAMPLING)
@pytest.mark.parametrize("route", INPUTS)
def test_a_field_acts_as_in_a_batch_file(client, batch, route, case):
    chat = route == "chat"
    reply = ask(client, **INPUTS[route], **SAMPLING[case], logprobs=True if chat else 0)
    lines = batch[f"{route} {case}"]
    for index, (choice, line) in enumerate(zip(reply.choices, lines, strict=True)):
        scores = choice.logprobs
        assert ([t.logprob for t in scores.content] if chat else scores.token_logprobs) == line[
            "logprobs"
        ]
        assert (choice.message.content if chat else choice.text) == line["text"]
        assert (reply if chat else choice).prompt_token_ids == line["prompt_token_ids"]
        assert (choice.index, choice.token_ids) == (index, line["token_ids"])
        assert (choice.finish_reason, choice.stop_reason) == (
            line["finish_reason"],
            line.get("stop_reason"),
        )
    assert reply.seed == lines[0]["seed"]
    counts = len(lines[0]["prompt_token_ids"]), sum(len(line["token_ids"]) for line in lines)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        *counts,
        sum(counts),
    )


def test_the_rows_above_differ(batch):
    """So that a field that was dropped on both routes would show."""
    outputs = {
        case: str([(line["token_ids"], line["text"]) for line in batch[f"completion {case}"]])
        for case in SAMPLING
    }
    assert outputs.pop("priority and salt") == outputs["the model's defaults"]
    assert len(set(outputs.values())) == len(outputs), outputs


def test_defaults_come_from_the_generation_config(client):
    def tokens(**fields):
        return ask(client, prompt=PROMPT, max_tokens=40, **fields).choices[0].token_ids

    assert tokens() == tokens(temperature=0.9, top_k=50) != tokens(temperature=1, top_k=0)


def test_a_chat_reply_passes_the_clients_strict_validation(server):
    with server.client(_strict_response_validation=True) as strict:
        reply = ask(strict, messages=HELLO, logprobs=True, top_logprobs=2, n=2)
        with strict.chat.completions.stream(
            model=NAME, messages=HELLO, seed=7, max_tokens=12, logit_bias={str(EOS): 100}
        ) as stream:
            assert stream.get_final_completion().choices[0].finish_reason == "stop"
    assert (reply.object, reply.model, reply.id[:9]) == ("chat.completion", NAME, "chatcmpl-")
    assert reply.choices[1].message.role == "assistant"
    assert f"fingerprint {reply.system_fingerprint}\n" in server.log()


PROMPTS = {
    "one text": "hello there",
    "token ids": [5, 6, 7],
    "texts": ["hello there", "and you", "hello there"],
    "lists of ids": [[5, 6, 7], [8]],
    "texts and ids": [[5, 6, 7], "and you"],
}


@pytest.mark.parametrize("case", PROMPTS)
def test_each_prompt_of_a_list_gets_what_it_would_alone(client, tokenizer, case):
    given = PROMPTS[case]
    prompts = [given] if case in ("one text", "token ids") else given
    reply = ask(client, prompt=given, n=2)
    alone = [choice for prompt in prompts for choice in ask(client, prompt=prompt, n=2).choices]
    assert [choice.index for choice in reply.choices] == list(range(2 * len(prompts)))
    assert [choice.token_ids for choice in reply.choices] == [choice.token_ids for choice in alone]
    ids = [tokenizer.encode(p).ids if isinstance(p, str) else p for p in prompts]
    assert [choice.prompt_token_ids for choice in reply.choices[::2]] == ids
    assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("prompt", [PROMPT, [PROMPT] * 3], ids=["one prompt", "three"])
def test_a_random_seed_is_reported_and_gives_the_answer_again(client, prompt):
    def texts(reply):
        return [choice.text for choice in reply.choices]

    first, second = (create(client, prompt=prompt, ignore_eos=True) for _ in range(2))
    assert len({*texts(first), *texts(second)}) == 2 * len(first.choices)
    assert texts(create(client, prompt=prompt, ignore_eos=True, seed=first.seed)) == texts(first)
    assert first.usage.completion_tokens == 16 * len(first.choices)


@pytest.mark.parametrize(
    "length",
    [3, 40, pytest.param(700, marks=pytest.mark.slow)],
    ids=["short", "written off the loop", "prefilled in chunks"],
)
def test_echo_and_prompt_logprobs_score_the_prompt(client, lockstep, model, tokenizer, length):
    prompt = " ".join(["é€", *PROMPT.split() * 60][:length])
    request = {"prompt": prompt, "seed": 7, "max_tokens": 12, "logprobs": 2, "prompt_logprobs": 3}
    (line,) = lockstep.generate(model, [request | {"echo": True}])
    choice, other = ask(client, **request, echo=True, n=2).choices
    scores, ids = choice.logprobs, line["prompt_token_ids"] + line["token_ids"]
    assert choice.text == line["text"] and choice.text.startswith(prompt)
    assert scores.token_logprobs == line["prompt_logprobs"] + line["logprobs"]
    assert scores.tokens[:6] == ["<s>", *(f"bytes:\\x{byte:02x}" for byte in "é€".encode())]
    assert scores.text_offset[:7] == [0, 0, 0, 1, 1, 1, 2]
    for at in range(6, len(line["prompt_token_ids"]) + 1):
        assert choice.text.startswith(tokenizer.decode([ids[at]]), scores.text_offset[at])

    tops = line["prompt_top_logprobs"] + line["top_logprobs"]
    assert scores.top_logprobs[0] is None and choice.prompt_logprobs[0] is None
    for at in range(1, len(ids)):
        wanted = {top["logprob"] for top in tops[at][:2]} | {scores.token_logprobs[at]}
        assert set(scores.top_logprobs[at].values()) == wanted
    for at, found in enumerate(choice.prompt_logprobs[1:], 1):
        wanted = {str(top["token_id"]): top["logprob"] for top in tops[at]}
        assert [found[key]["rank"] for key in wanted] == [1, 2, 3]
        wanted[str(ids[at])] = scores.token_logprobs[at]
        assert {key: item["logprob"] for key, item in found.items()} == wanted
    assert other.prompt_logprobs == choice.prompt_logprobs


def test_chat_logprobs(client, lockstep, model, tokenizer):
    request = {"messages": HELLO, "seed": 7, "max_tokens": 12, "prompt_logprobs": 0}
    (line,) = lockstep.generate(model, [request | {"logprobs": 20}])
    reply = ask(client, **request, logprobs=True, top_logprobs=20)
    content = reply.choices[0].logprobs.content
    for token, tops in zip(content, line["top_logprobs"], strict=True):
        assert [(t.token, t.logprob) for t in token.top_logprobs] == [
            (t["token"], t["logprob"]) for t in tops
        ]
    joined = bytes(byte for token in content for byte in token.bytes)
    assert joined.decode(errors="replace") == tokenizer.decode(line["token_ids"], False)
    scores = [next(iter(found.values()))["logprob"] for found in reply.prompt_logprobs[1:]]
    assert scores == line["prompt_logprobs"][1:]


def test_tokens_as_ids(client):
    choice = ask(client, prompt=[1], logprobs=0, return_tokens_as_token_ids=True).choices[0]
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]


def test_max_completion_tokens_wins(client):
    reply = ask(client, messages=HELLO, max_completion_tokens=3, max_tokens=9)
    assert reply.usage.completion_tokens == 3


def test_usage_reports_cached_tokens_within_a_salt(client):
    def cached(salt):
        reply = create(client, prompt=list(range(100, 140)), max_tokens=1, cache_salt=salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_choices_share_the_prompts_pages(server, client):
    before = server.metrics()["kv_cache_cached_pages"]
    create(client, prompt=list(range(300, 620)), max_tokens=2, n=16)
    assert server.metrics()["kv_cache_cached_pages"] - before == 20


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


CHATS = {
    "BOS once": ({"messages": HELLO}, RENDERED),
    "BOS added on request": ({"messages": HELLO, "add_special_tokens": True}, "<s>" + RENDERED),
    "no generation prompt": (
        {"messages": HELLO, "add_generation_prompt": False},
        "<s>user\nhello</s>",
    ),
    "final message continued": (
        {"messages": HELLO, "add_generation_prompt": False, "continue_final_message": True},
        "<s>user\nhello",
    ),
    "parts for every role": (
        {
            "messages": [
                {"role": role, "content": parts("a", "b")}
                for role in ("system", "developer", "user", "assistant", "tool")
            ]
        },
        "".join(
            f"<s>{role}\na\nb</s>" for role in ("system", "system", "user", "assistant", "tool")
        )
        + "<s>assistant\n",
    ),
    "a reply sent back": (
        {"messages": [{"role": "assistant", "content": None, "refusal": None, "tool_calls": []}]},
        "<s>assistant\n</s><s>assistant\n",
    ),
    "no images": (
        {"messages": [HELLO[0] | {"images": []}]},
        "<s>user\nhello</s><s>assistant\n",
    ),
    "NUL in the text": (
        {"messages": [{"role": "user", "content": "a\0b"}]},
        "<s>user\na\0b</s><s>assistant\n",
    ),
}


@pytest.mark.parametrize("case", CHATS)
def test_a_chat_becomes_this_prompt(server, client, tokenizer, case):
    fields, text = CHATS[case]
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert ask(client, **fields).prompt_token_ids == ids
    assert server.post("/tokenize", fields).json()["tokens"] == ids


def test_tokenize_and_detokenize(server, client, tokenizer):
    def call(path, **body):
        return client.post(server.url + path, body={"model": NAME, **body}, cast_to=object)

    text = "héllo <s>world\n"
    wanted = tokenizer.encode(text)
    assert call("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(wanted.ids),
        "max_model_len": 16384,
        "tokens": wanted.ids,
        "token_strs": wanted.tokens,
    }
    assert call("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == wanted.ids[1:]
    assert call("/detokenize", tokens=wanted.ids[1:]) == {"prompt": text}
    assert call("/detokenize", tokens=wanted.ids, skip_special_tokens=True) == {
        "prompt": "héllo world\n"
    }
    assert call("/detokenize", tokens=[]) == {"prompt": ""}


def test_models(server, client, model):
    listed = client.models.list().data
    assert [(m.id, m.root, m.max_model_len) for m in listed] == [
        (name, str(model), 16384) for name in (NAME, "org/alias")
    ]
    assert client.models.retrieve("org/alias") == listed[1]
    assert client.completions.create(model="org/alias", prompt="a", max_tokens=1).model == NAME
    assert server.get("/version").json()["build"] in server.get("/metrics").body.decode()
    for call in (
        client.models.retrieve,
        lambda name: client.completions.create(model=name, prompt="a"),
    ):
        with pytest.raises(openai.NotFoundError) as refusal:
            call("gpt-4")
        assert refusal.value.code == "model_not_found"


def spell(server, data, **fields):
    """Makes the model say these distinct bytes in order, and returns each event's choice."""
    assert len(data) == len(set(data)) <= 4
    # Each byte is the best by far until it has been used, and its penalty then puts it last.
    bias = {str(byte): 100 - 20 * at for at, byte in enumerate(data)}
    request = {
        "prompt": [300],
        "max_tokens": len(data),
        "temperature": 0,
        "logit_bias": bias,
        "repetition_penalty": 1000,
        **fields,
    }
    events = server.post(COMPLETIONS, request | {"stream": True}).events()
    deltas = [event["choices"][0]["text"] for event in events]
    assert "".join(deltas) == server.post(COMPLETIONS, request).json()["choices"][0]["text"]
    return deltas


STREAMS = {
    "stop string across tokens": (b"abcd", {"stop": "abcd"}, ["", "", "", ""]),
    "tail that cannot stop any more": (b"abcd", {"stop": "abx"}, ["", "", "abc", "d"]),
    "tail at the end": (b"abcd", {"stop": "cde"}, ["a", "b", "", "cd"]),
    "character across tokens": ("中!".encode(), {}, ["", "", "中", "!"]),
    "character cut short": ("!中".encode()[:3], {}, ["!", "", "\ufffd"]),
    "line ends": (b'\r\n"\0', {}, ["\r", "\n", '"', "\0"]),
}


@pytest.mark.parametrize("case", STREAMS)
def test_a_stream_holds_back_what_is_not_final(server, case):
    data, fields, deltas = STREAMS[case]
    assert spell(server, data, **fields) == deltas


NULLABLE = {
    *itertools.chain(*SAMPLING.values()),
    *OFFICIAL - {"prompt", "messages"},
    *("model", "prompt_logprobs", "return_token_ids", "chat_template_kwargs", "tools", "suffix"),
    *("add_special_tokens", "add_generation_prompt", "continue_final_message", "response_format"),
}
HARMLESS = {
    "nulls": dict.fromkeys(NULLABLE),
    "no tools": {"tools": [], "tool_choice": "none", "parallel_tool_calls": True, "functions": []},
    "tools left to the model": {"tool_choice": "auto"},
    "labels": {"user": "me", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
    "plain text": {"response_format": {"type": "text"}, "modalities": ["text"], "suffix": ""},
    "nothing": {"stop": [], "logit_bias": {}, "best_of": 1, "echo": False, "logprobs": False},
    "usage without a stream": {"stream_options": {"include_usage": True}},
    "top_p of 1": {"top_p": 1},
}


@pytest.mark.parametrize("case", HARMLESS)
@pytest.mark.parametrize("route", INPUTS)
def test_harmless_values_change_nothing(server, route, case):
    path = CHAT if route == "chat" else COMPLETIONS
    base = {**INPUTS[route], "seed": 7, "max_tokens": 8}
    assert (
        server.post(path, HARMLESS[case] | base).json()["choices"]
        == server.post(path, base).json()["choices"]
    )


def test_a_null_seed_or_budget_takes_the_default(client):
    reply = create(client, prompt="a", max_tokens=None, seed=None, ignore_eos=True)
    assert reply.usage.completion_tokens == 16 and 0 <= reply.seed < 2**53


@pytest.mark.parametrize("route", INPUTS)
def test_top_p_of_0_keeps_the_best_token(client, route):
    narrow, greedy = (ask(client, **INPUTS[route], **f) for f in ({"top_p": 0}, {"temperature": 0}))
    assert narrow.choices[0].token_ids == greedy.choices[0].token_ids


def test_filters_do_not_alter_scores(server):
    request = {"prompt": "four words are enough", "echo": True, "logprobs": 1, "max_tokens": 1}
    filtered, free = (
        server.post(COMPLETIONS, request | fields).json()["choices"][0]["logprobs"]
        for fields in ({"top_k": 1}, {"temperature": 0})
    )
    assert filtered == free and min(free["token_logprobs"][1:]) > -50


@pytest.mark.parametrize("prompt", ["four words are enough", [7]], ids=["text", "one token"])
def test_no_budget_returns_only_the_prompt(client, prompt):
    reply = ask(client, prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.token_ids) == (prompt if isinstance(prompt, str) else "\x07", [])
    assert len(choice.logprobs.token_logprobs) == reply.usage.prompt_tokens
    assert (reply.usage.completion_tokens, choice.finish_reason) == (0, "length")


def test_usage_comes_in_a_last_chunk_of_its_own(server):
    def usages(**options):
        request = {"messages": HELLO, "max_tokens": 2, "ignore_eos": True, "stream": True}
        events = server.post(CHAT, request | {"stream_options": options}).events()
        return [
            (
                len(e["choices"]),
                e.get("usage", "absent") and e.get("usage", {}).get("completion_tokens", "absent"),
            )
            for e in events
        ]

    assert usages() == [(1, "absent")] * 3
    assert usages(include_usage=True) == [(1, None)] * 3 + [(0, 2)]
    assert usages(include_usage=True, continuous_usage_stats=True) == [
        (1, 0),
        (1, 1),
        (1, 2),
        (0, 2),
    ]
