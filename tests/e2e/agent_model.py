"""A one-layer Llama that reasons, calls tools and answers from their results, in Hermes's format.

    python tests/e2e/agent_model.py /tmp/agent

Its weights are built from the tables below, not trained, so any wording around its few words will
do. It thinks for a few sampled words, and then:

    with no tools                    greets
    asked about one of CITIES        calls get_weather for it, and get_time too if asked " when"
    told one of SKIES by a tool      says "It is sunny in Oslo."

Under a grammar that forbids its choice, it closes strings, lists and objects as soon as it may.

Each of the first heads finds the latest of some tokens, and notes a fact about it. Each of the
first neurons is a rule, which fires on the current token and some facts. The other heads and
neurons are random, and sway the sampled words: their log-probabilities depend on all the context.
"""

import json
import sys
from pathlib import Path

import checkpoints
import numpy as np
from checkpoints import Array

CITIES = ("Paris", "Oslo", "Lima")
SKIES = ("sunny", "rainy", "snowy")
GREETINGS = ("Hello", "Welcome", "Greetings")
VERBS = (" ponder", " muse", " reckon", " dwell")
ADVERBS = (" briefly.\n", " calmly.\n", " deeply.\n", " gladly.\n")
START, END = "<|im_start|>", "<|im_end|>"

TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools>\nCall one as <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>' }}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\n' }}
        {%- if message.reasoning_content %}
            {{- '<think>\n' + message.reasoning_content | trim + '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n' if message.content or not loop.first else '' }}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
""".strip()

# For each head, the tokens that it seeks, and the fact that holds while each is the latest.
HEADS: list[dict[str, str | None]] = [
    {"<tools>": "tools"},
    {"user\n": None, "</tool_response>": "result"},
    {"user\n": None, " when": "time wanted"},
    {START: None, "get_weather": "weather called", "get_time": None},
    {city + end: city for city in CITIES for end in ("", ".")},
    {sky: sky for sky in SKIES},
]

# The current token, the facts needed, and the tokens that may follow. An earlier rule wins.
Rule = tuple[str, tuple[str, ...], tuple[str, ...]]
RULES: list[Rule] = [
    ("\n", ("weather called",), ("<tool_call>",)),
    ("\n", (), ("<think>",)),
    ("<think>", (), ("\nLet me",)),
    ("\nLet me", (), VERBS),
    *((verb, (), ADVERBS) for verb in VERBS),
    *((adverb, (), ("</think>",)) for adverb in ADVERBS),
    ("</think>", (), ("\n\n",)),
    ("\n\n", ("result",), ("It is ",)),
    ("\n\n", ("result",), ('{"',)),
    ("\n\n", ("tools",), ("<tool_call>",)),
    ("\n\n", (), GREETINGS),
    *((greeting, (), (", friend.",)) for greeting in GREETINGS),
    # A call.
    ("<tool_call>", (), ('\n{"name": "',)),
    ('\n{"name": "', ("weather called",), ("get_time",)),
    ('\n{"name": "', (), ("get_weather",)),
    ("get_time", (), ('", "arguments": ',)),
    ("get_weather", (), ('", "arguments": ',)),
    ('", "arguments": ', ("weather called",), ('{"city": "',)),
    ('", "arguments": ', (), ("{}}\n",)),
    *(('{"city": "', (city,), (city,)) for city in CITIES),
    *((city, ("weather called",), ('"}}\n',)) for city in CITIES),
    ('"}}\n', (), ("</tool_call>",)),
    ("{}}\n", (), ("</tool_call>",)),
    ("</tool_call>", ("time wanted", "weather called"), ("\n",)),
    # An answer.
    *(("It is ", (sky,), (sky,)) for sky in SKIES),
    *((sky, (), (" in ",)) for sky in SKIES),
    *((" in ", (city,), (f"{city}.",)) for city in CITIES),
    # A string that a grammar has opened.
    *(('"', (word,), (word,)) for word in CITIES + SKIES),
]

# What follows where no rule does, or none is allowed, best first.
FALLBACKS = (END, '"', "}", "]", ",", ":", "{", "[", "7")

WORDS = list(
    dict.fromkeys(
        [START, END, "<tool_response>"]
        + [word for head in HEADS for word in head]
        + [word for current, _, following in RULES for word in (current, *following)]
    )
)
FACTS = list(dict.fromkeys(fact for head in HEADS for fact in head.values() if fact))
ADDED = [word for word in WORDS if len(word) > 1]
FIRST_ADDED = 258  # after the bytes, <s> and </s>

# The residual stream: the current word (or OTHER), the facts, the next word, and then noise.
OTHER = len(WORDS)
FACT = OTHER + 1
NEXT = FACT + len(FACTS)
NOISE = NEXT + len(WORDS)
HIDDEN = 128
UNIT = HIDDEN**0.5  # the current word's 1, after a norm
FAINT = 2**-12  # the scale of all the rest, so that it does not move the norms
ROPE_THETA = 1e6


def token_id(word: str) -> int:
    return FIRST_ADDED + ADDED.index(word) if word in ADDED else ord(word)


VARIANT = checkpoints.Variant(
    layers=1,
    hidden=HIDDEN,
    kv_heads=8,
    ffn=256,
    vocab=FIRST_ADDED + len(ADDED),
    positions=16384,
    config={"rope_theta": ROPE_THETA, "eos_token_id": token_id(END), "bos_token_id": None},
)


def _embed(table: Array) -> None:
    table[:, :NOISE] = 0
    table *= FAINT
    table[:, OTHER] = 1
    for i, word in enumerate(WORDS):
        table[token_id(word)] = np.arange(HIDDEN) == i


def _seek(q: Array, k: Array, v: Array, o: Array) -> None:
    """RoPE's slowest pair turns so little that a sought token's score falls in a straight line with
    its distance, by 2 for each token. It stays above the 0 of the other tokens."""
    size = VARIANT.head_dim
    turn = ROPE_THETA ** (2 / size - 1)
    gain = (2 * size**0.5 / turn) ** 0.5 / UNIT
    for head, sought in enumerate(HEADS):
        rows = slice(head * size, (head + 1) * size)
        real, imaginary = rows.start + size // 2 - 1, rows.stop - 1
        q[rows] = k[rows] = v[rows] = o[:, rows] = 0
        q[real, :FACT], q[imaginary, :FACT] = gain / 16, gain
        for i, (word, fact) in enumerate(sought.items()):
            k[real, WORDS.index(word)] = gain
            if fact:
                v[rows.start + i, WORDS.index(word)] = 1 / UNIT
                o[FACT + FACTS.index(fact), rows.start + i] = FAINT


def _obey(gate: Array, up: Array, down: Array) -> None:
    """A gate is 32 if all of its rule's conditions hold, and -32 or less otherwise."""
    for neuron, (current, facts, following) in enumerate(RULES):
        rank = sum(rule[0] == current for rule in RULES[:neuron])
        gate[neuron] = up[neuron] = down[:, neuron] = 0
        gate[neuron, :FACT] = -(len(facts) + 0.5)
        gate[neuron, WORDS.index(current)] += 1
        gate[neuron, [FACT + FACTS.index(fact) for fact in facts]] = 1 / FAINT
        gate[neuron] *= 64 / UNIT
        up[neuron, :FACT] = 1 / (32 * UNIT)
        down[[NEXT + WORDS.index(word) for word in following], neuron] = (10 - rank) * FAINT


def _predict(head: Array) -> None:
    """A rule's tokens get logits of 250 to 500, and the fallbacks 200 or less."""
    head[:, :NOISE] = 0
    head *= 1 / (FAINT * UNIT)
    for rank, word in enumerate(FALLBACKS):
        head[token_id(word), :FACT] = (200 - 20 * rank) / UNIT
    for i, word in enumerate(WORDS):
        head[token_id(word), NEXT + i] = 50 / (FAINT * UNIT)


def make_tensors() -> dict[str, Array]:
    tensors = checkpoints.make_tensors(VARIANT)
    q, k, v, o = (tensors[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qkvo")
    gate, up, down = (
        tensors[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("gate", "up", "down")
    )
    for name, tensor in tensors.items():
        if "norm" in name:
            tensor[:] = 1
    for output in (o, down):
        output[:NOISE] = 0
        output *= FAINT
    _embed(tensors["model.embed_tokens.weight"])
    _seek(q, k, v, o)
    _obey(gate, up, down)
    _predict(tensors["lm_head.weight"])
    return tensors


def _write_tokenizer(folder: Path) -> None:
    checkpoints.write_tokenizer(folder, FIRST_ADDED)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [
        like | {"id": token_id(word), "content": word, "special": word in (START, END)}
        for word in ADDED
    ]
    checkpoints.write_json(folder / "tokenizer.json", tokenizer)
    checkpoints.write_json(
        folder / "tokenizer_config.json", {"eos_token": END, "chat_template": TEMPLATE}
    )


def write(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    checkpoints.write_json(folder / "config.json", checkpoints.make_config(VARIANT))
    checkpoints.write_weights(folder, make_tensors())
    _write_tokenizer(folder)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
