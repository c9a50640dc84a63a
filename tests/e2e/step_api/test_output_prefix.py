"""An outside scheduler rescores and resumes an answer, under masks of its own too."""

from serving import EXTERNAL, SMALL, Code, admit, prompt, refused, step
from test_masks import mask

from lockstep import pb

SETTINGS = {"temperature": 0.7, "top_k": 50, "frequency_penalty": -2, "logprobs": 2}


def given(sequence_id, tokens, max_tokens):
    message = admit(sequence_id, prompt(5) + tokens, max_tokens=max_tokens, **SETTINGS)
    message.output_prefix_length = len(tokens)
    return message


def run(session, sequence_id, tokens, token_mask=b"", **fields):
    runs = [pb.Run(sequence_id=sequence_id, tokens=tokens, token_mask=token_mask)]
    return session.step(pb.StepRequest(run=runs, **fields)).results[0]


def test_given_output_has_the_sampled_bits(start):
    flags = [*EXTERNAL, *SMALL, "--logprobs-mode", "processed_logprobs"]
    with start(*flags) as server, server.client() as client:
        session, few = client.attach(), mask(3, 4, 5)
        first = run(session, 1, 5, few, admit=[given(1, [], 4)])
        sampled = [first, *(run(session, 1, 1, few) for _ in range(3))]
        tokens = [result.token_ids[0] for result in sampled]
        logprobs = [result.logprobs[0] for result in sampled]

        resumed = run(session, 2, 8, few, admit=[given(2, tokens[:3], 1)])
        assert resumed.prompt_logprobs.first_position == 5
        assert [*resumed.prompt_logprobs.logprobs, *resumed.logprobs] == logprobs
        assert resumed.prompt_logprobs.top_logprobs[0] == first.top_logprobs[0]

        scored = run(session, 3, 8, few, admit=[given(3, tokens, 0)])
        assert list(scored.prompt_logprobs.logprobs) == logprobs
        assert scored.finish_reason == pb.FINISH_REASON_LENGTH
        assert [s.output_prefix_length for s in client.sequences()] == [0, 3, 4]

        fork = pb.Fork(sequence_id=4, parent_id=2)
        forked = run(session, 4, 1, few, fork=[fork])
        assert (forked.logprobs, forked.HasField("prompt_logprobs")) == (logprobs[3:], False)

        whole = given(5, [], 1)
        whole.output_prefix_length = 5
        with refused(Code.INVALID_ARGUMENT, "output_prefix_length"):
            session.step(step(admit=[whole]))
