"""What a model with recurrent layers takes from the prefix cache, in chats as people hold them."""

import random
import string

import checkpoints
import pytest
from api_server import serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# Like Qwen's, it opens the reasoning at the prompt's end, and writes earlier answers without it.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
    "{% if reasons %}<reasoning>\n{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(checkpoints.TINY_RECURRENT, tmp_path_factory.mktemp("recurrent"))


@pytest.fixture(scope="module")
def server(lockstep, model, tmp_path_factory):
    with serve(lockstep, model, tmp_path_factory.mktemp("log"), "--chat-template", TEMPLATE) as up:
        yield up


def digits(chance, count):
    """Each is a token."""
    return "".join(chance.choices(string.digits, k=count))


def ask(server, path, **body):
    reply = server.post(path, {"ignore_eos": True, "seed": 1, "return_token_ids": True} | body)
    answer = reply.json()
    usage = answer["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0], usage["prompt_tokens"], cached


@pytest.mark.parametrize(("reasons", "n"), [(False, 1), (True, 1), (True, 3)])
def test_a_turn_computes_little_more_than_what_is_new(server, reasons, n):
    chance, messages, last_prompt = random.Random(n * reasons), [], 0
    for _ in range(10):
        messages.append({"role": "user", "content": digits(chance, chance.choice([5, 40, 300]))})
        body = {"messages": messages, "chat_template_kwargs": {"reasons": reasons}}
        body |= {"max_tokens": chance.choice([8, 150]), "logprobs": True, "n": n}
        choice, length, cached = ask(server, CHAT, **body)
        assert last_prompt - cached <= 256
        last_prompt = length
        text = choice["message"]["content"]
        messages = [
            *messages,
            {"role": "assistant", "content": text[len(text) // 2 :] if reasons else text},
        ]
    assert cached > 700
    assert ask(server, CHAT, **body, cache_salt="alone") == (choice, length, 0)


def test_an_answer_that_comes_back_as_it_was_is_cached(server):
    choice, _, _ = ask(server, COMPLETIONS, prompt=[7] * 50, max_tokens=400)
    body = {"prompt": [7] * 50 + choice["token_ids"] + [8] * 9, "max_tokens": 8, "logprobs": 1}
    choice, length, cached = ask(server, COMPLETIONS, **body)
    assert cached == 384
    assert ask(server, COMPLETIONS, **body, cache_salt="alone") == (choice, length, 0)


def test_a_shared_system_prompt_is_cached_from_the_third_request(server):
    chance = random.Random(2)
    system = {"role": "system", "content": digits(chance, 4000)}
    hits = [
        ask(
            server,
            CHAT,
            messages=[system, {"role": "user", "content": digits(chance, 200)}],
            max_tokens=1,
        )[2]
        for _ in range(5)
    ]
    assert hits == [0, 0, 4000, 4000, 4000]
    assert server.metrics()["prefix_cache_states"] > 0
