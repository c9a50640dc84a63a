"""No recurrent state outlives the weights or the memory that it came from."""

from dataclasses import replace

import checkpoints
import pytest
import trials
from test_control import open_stream, tokens_of

pytestmark = pytest.mark.cpu

MODEL = replace(checkpoints.TINY_RECURRENT, vocab=300)
PROMPT = list(range(3, 203))


def ask(server, **body):
    reply = server.complete(**{"prompt": PROMPT, "max_tokens": 4, "temperature": 0} | body)
    return trials.answers_of(reply), reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_states_are_computed_again_after_an_update_and_a_sleep(start, tmp_path):
    old, new = (checkpoints.write(MODEL, tmp_path / str(seed), seed=seed) for seed in range(2))
    with start("--num-gpu-blocks-override", 400, model=old) as server:
        before, _ = ask(server)
        assert ask(server) == (before, 160)

        stream = open_stream(server, temperature=0)
        server.update(new)
        server.post("/resume")
        events = list(stream)
        cut, tokens = events[-1]["choices"][0]["weight_versions"][0]["end"], tokens_of(events)
        rest = {"prompt": trials.PREFIX + tokens[:cut], "max_tokens": len(tokens) - cut}
        assert ask(server, **rest, cache_salt="alone")[0][0][0] == tokens[cut:]

        after, cached = ask(server)
        assert after != before and cached == 0
        assert ask(server) == (after, 160)
        server.post("/sleep")
        server.post("/wake_up")
        assert ask(server) == (after, 0)
