"""A padding id among the best tokens, over HTTP and gRPC: it has a score and a rank, no text."""

import openai
import padded
import pytest
import serving
from padded import PROMPT, TOP
from serving import KEY, Code, refused

from lockstep import pb

pytestmark = pytest.mark.cpu

TOKENS, ROWS = 603, 640
WANT = padded.expected(ROWS)
FIRST = len(PROMPT) - 1  # where the output's scores start
GREEDY = {"model": "tiny", "max_tokens": 12, "temperature": 0}


def close(logprobs):
    return pytest.approx(logprobs, abs=1e-3)


@pytest.fixture(scope="module")
def server(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded")
    flags = ["--dtype", "float32", "--served-model-name", "tiny"]
    with serving.serve(lockstep, padded.write(folder, TOKENS, ROWS), folder, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    url, direct = server.logged(r"HTTP on (\S+)")[1], openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=direct) as client:
        yield client


def test_grpc(server):
    sampling = {"temperature": 0, "logprobs": TOP, "ignore_eos": True, "max_tokens": 12}
    request = pb.GenerateRequest(prompt_token_ids=PROMPT, sampling=sampling)
    with server.client() as client:
        tops = [top for reply in client.generate(request) for top in reply.top_logprobs]
    assert [top.token_ids for top in tops] == WANT["top_ids"][FIRST:]
    assert [list(top.logprobs) for top in tops] == list(map(close, WANT["top_logprobs"][FIRST:]))
    for top, token in zip(tops, WANT["token_ids"], strict=True):
        ids = list(top.token_ids)
        assert top.rank == ids.index(token) + 1 if token in ids else top.rank > TOP


def test_a_completion(http):
    extra = {"prompt_logprobs": TOP, "ignore_eos": True}
    [choice] = http.completions.create(
        prompt=PROMPT, logprobs=TOP, extra_body=extra, **GREEDY
    ).choices
    assert choice.logprobs.token_logprobs == close(WANT["logprobs"][FIRST:])

    # Texts are the keys here, so the best of the padding stands for all of it.
    tops = choice.logprobs.top_logprobs
    for top, ids, scores in zip(
        tops, WANT["top_ids"][FIRST:], WANT["top_logprobs"][FIRST:], strict=True
    ):
        assert top[""] == close(max(x for i, x in zip(ids, scores, strict=True) if i >= TOKENS))

    for top, ids in zip(choice.prompt_logprobs[1:], WANT["top_ids"][:FIRST], strict=True):
        got = [(top[str(i)]["rank"], top[str(i)]["decoded_token"] == "") for i in ids]
        assert got == [(rank, i >= TOKENS) for rank, i in enumerate(ids, 1)]


def test_a_chat(http):
    def content(**extra):
        chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
        reply = http.chat.completions.create(top_logprobs=TOP, extra_body=extra, **chat, **GREEDY)
        return [top for item in reply.choices[0].logprobs.content for top in item.top_logprobs]

    ids = [int(top.token.split(":")[1]) for top in content(return_tokens_as_token_ids=True)]
    assert max(ids) >= TOKENS
    assert [(top.token, top.bytes) == ("", []) for top in content()] == [i >= TOKENS for i in ids]


def test_every_reported_id_can_be_detokenized(server, http):
    ids = [ord("a"), TOKENS, ROWS - 1, ord("b")]
    route = str(http.base_url.join("/detokenize"))
    assert http.post(route, body={"tokens": ids}, cast_to=object) == {"prompt": "ab"}
    with pytest.raises(openai.BadRequestError, match=f"token id {ROWS}"):
        http.post(route, body={"tokens": [ROWS]}, cast_to=object)
    with server.client() as client:
        assert client.detokenize(ids) == "ab"
        with refused(Code.INVALID_ARGUMENT, f"token id {ROWS}"):
            client.detokenize([ROWS])
