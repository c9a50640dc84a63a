"""Constraints in Generate, and an outside scheduler's own masks."""

import json
import re

import numpy as np
import pytest
from serving import TINY, Code, admit, prompt, refused

from lockstep import pb

WORDS = -(-TINY.vocab // 32)
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


def mask(*tokens):
    bits = np.zeros(32 * WORDS, dtype=bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").tobytes()


def generate(user, **fields):
    sampling = pb.SamplingParams(seed=1, max_tokens=100)
    request = pb.GenerateRequest(prompt_token_ids=prompt(5), sampling=sampling, **fields)
    return list(user.generate(request))


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"json": json.dumps(SCHEMA), "disable_any_whitespace": True}, r"\[\w+,\w+\]"),
        ({"regex": "[xy]{4}"}, "[xy]{4}"),
        ({"choice": {"texts": ["left", "right"]}}, "left|right"),
        ({"grammar": 'start: "a" "b"'}, "ab"),
    ],
)
def test_generate_holds_to_a_grammar(user, outputs, pattern):
    replies = generate(user, structured_outputs=outputs)
    assert re.fullmatch(pattern, "".join(reply.text for reply in replies))
    assert replies[-1].finish_reason == pb.FINISH_REASON_STOP


def test_generate_takes_the_lists_and_names_what_it_refuses(user):
    replies = generate(user, allowed_token_ids=[3, 2000])
    assert {token for reply in replies for token in reply.token_ids} <= {3, 2000}
    replies = generate(user, structured_outputs={"regex": "[QZ]{9}"}, bad_words=["Q"])
    assert "".join(reply.text for reply in replies) == "Z" * 9
    with refused(Code.INVALID_ARGUMENT, '"not"'):
        generate(user, structured_outputs={"json": '{"not": {}}'})


def test_each_run_of_a_pipeline_takes_its_own_mask(session):
    admits = [admit(1, prompt(5)), admit(2, prompt(5))]
    with session.pipeline() as pipeline:
        for token, new in ((2097, admits), (31, [])):
            n = 5 if new else 1
            runs = [pb.Run(sequence_id=1, tokens=n), pb.Run(sequence_id=2, tokens=n)]
            runs[1].token_mask = mask(token)
            pipeline.send(pb.StepRequest(admit=new, run=runs))
        results = [pipeline.receive().results for _ in range(2)]
    assert [masked.token_ids[0] for _, masked in results] == [2097, 31]

    alone = session.step(
        pb.StepRequest(admit=[admit(3, prompt(5))], run=[pb.Run(sequence_id=3, tokens=5)])
    )
    assert alone.results[0].token_ids == results[0][0].token_ids != [2097]


def test_a_mask_of_the_wrong_size_is_refused_and_an_empty_one_ends_its_sequence(session):
    def run(token_mask):
        runs = [pb.Run(sequence_id=1, tokens=5, token_mask=token_mask)]
        return session.step(pb.StepRequest(admit=[admit(1, prompt(5))], run=runs))

    with refused(Code.INVALID_ARGUMENT, f"token_mask must have {4 * WORDS} bytes"):
        run(b"\xff")
    (result,) = run(mask(TINY.vocab)).results
    assert result.finish_reason == pb.FINISH_REASON_ERROR
    assert "no token" in result.error
