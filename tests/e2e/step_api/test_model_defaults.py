"""The lists and the least length of generation_config.json are defaults over gRPC too."""

import json

import pytest
import tokenizers

from lockstep import pb

pytestmark = pytest.mark.cpu

END, FAVOURITE = 20, 97


def test_a_request_gets_them_unless_it_brings_its_own(start, model):
    letter = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).decode([FAVOURITE])
    defaults = {"eos_token_id": END, "min_new_tokens": 2, "stop_strings": letter * 4}
    defaults |= {"sequence_bias": [[[END], 100.0], [[FAVOURITE], 50.0]]}
    flags = "--override-generation-config", json.dumps(defaults)

    def tokens(stop=(), **sampling):
        sampling |= {"temperature": 0, "max_tokens": 6}
        request = pb.GenerateRequest(prompt_token_ids=[5], stop=stop, sampling=sampling)
        return [token for reply in client.generate(request) for token in reply.token_ids]

    with start(*flags) as server, server.client() as client:
        assert tokens() == [FAVOURITE] * 2 + [END]
        assert tokens(min_tokens=1) == [FAVOURITE, END]
        assert tokens(logit_bias={FAVOURITE: 100}) == [FAVOURITE] * 4
        assert tokens(logit_bias={FAVOURITE: 100}, stop=["unseen"]) == [FAVOURITE] * 6
