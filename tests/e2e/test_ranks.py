"""The worker's ways of sharing out a step, held to what one rank makes of the same requests."""

import copy

import checkpoints
import pytest

# A step of over 256 rows has two blocks of logits, and the decodes that follow are small steps.
# Prompts end inside a page, so that the choices of one request must copy it.
REQUESTS = [
    {"prompt": [(7 * i * i + 3) % 290 for i in range(270)], "prompt_logprobs": 2, "max_tokens": 3},
    {"prompt": list(range(5, 26)), "n": 3, "max_tokens": 9, "top_k": 40, "logprobs": 3},
    {"prompt": [1], "max_tokens": 5, "temperature": 0, "logit_bias": {"17": 4.5}},
    {"prompt": [9, 9, 9], "max_tokens": 7, "top_p": 0.8, "repetition_penalty": 1.3},
    {"prompt": [4, 2], "n": 2, "max_tokens": 6, "structured_outputs": {"regex": "([a-f]+,)+"}},
]
REQUESTS = [{"seed": i, "ignore_eos": True, **request} for i, request in enumerate(REQUESTS)]
LIMITS = ["--max-num-seqs", 12, "--max-num-batched-tokens", 320, "--max-model-len", 512]
SLOW = pytest.mark.slow


def bits(results):
    """The fingerprint names the device, so it is left out."""
    return [result | {"fingerprint": None} for result in results]


@pytest.fixture(scope="module")
def simulated_gpu(lockstep):
    """The program, with tests/worker/simulated_gpu.h as its CUDA back end."""
    program = copy.copy(lockstep)
    program.path = lockstep.build / "testbin" / "lockstep-simulated-gpu"
    program.device = "cuda"
    return program


@pytest.mark.parametrize(
    ("variant", "tp", "flags"),
    [
        pytest.param("llama-9-heads", 2, ["--dtype", "bfloat16"], id="all-reduce"),
        pytest.param("llama-52-heads", 3, [], id="52 heads on 3 ranks", marks=SLOW),
        pytest.param("llama-biases", 5, ["--dtype", "float16"], id="two subtrees on a rank"),
        pytest.param("gpt2", 6, [], id="learned positions and a tied head", marks=SLOW),
        pytest.param("llama-tied", 7, [], id="a vocabulary on most ranks", marks=SLOW),
        pytest.param("llama-1-head", 8, [], id="most ranks hold nothing"),
        pytest.param("llama-biases", 4, ["--load-format", "dummy"], id="dummy weights", marks=SLOW),
    ],
)
def test_ranks_give_the_bits_of_one(lockstep, checkpoint, variant, tp, flags):
    model = checkpoint(variant)
    one = lockstep.generate(model, REQUESTS, *LIMITS, *flags)
    assert len({tuple(result["token_ids"]) for result in one}) == 8
    assert lockstep.generate(model, REQUESTS, *LIMITS, *flags, "--tp", tp) == one


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("variant", "tp", "flags"),
    [
        pytest.param("llama-biases", 1, [], id="graphs"),
        pytest.param("gpt2", 2, ["--enforce-eager"], id="eager"),
        pytest.param("llama-9-heads", 3, [], id="collectives in graphs"),
        pytest.param("llama-1-head", 4, [], id="ranks without a cache"),
    ],
)
def test_a_queued_device_gives_the_bits_of_the_cpu(
    lockstep, simulated_gpu, checkpoint, variant, tp, flags
):
    common = [checkpoint(variant), REQUESTS, *LIMITS, "--dtype", "bfloat16"]
    queued = simulated_gpu.generate(*common, "--tp", tp, "--num-gpu-blocks-override", 64, *flags)
    assert bits(queued) == bits(lockstep.generate(*common))


@pytest.mark.cpu
@pytest.mark.slow
def test_weights_survive_the_reuse_of_staging_buffers(lockstep, simulated_gpu, tmp_path):
    three_windows = checkpoints.Variant(hidden=256, vocab=140_000, dtype="bfloat16")
    model = checkpoints.write(three_windows, tmp_path, tokenizer=False)
    common = [model, REQUESTS[2:4], *LIMITS, "--dtype", "bfloat16", "--skip-tokenizer-init"]
    queued = simulated_gpu.generate(*common, "--num-gpu-blocks-override", 64)
    assert bits(queued) == bits(lockstep.generate(*common))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param(["--tp", 2], "2 ranks need a GPU each", id="more ranks than GPUs"),
        pytest.param(["--gpu-memory-utilization", 0.01], "does not fit", id="no room to load"),
        pytest.param(
            ["--num-gpu-blocks-override", 10**6], "1000000 pages takes", id="no room for pages"
        ),
    ],
)
def test_what_the_gpu_cannot_hold_is_refused(simulated_gpu, checkpoint, flags, message):
    args = ["generate", checkpoint("llama"), "Hi", "--device", "cuda", *LIMITS, *flags]
    assert message in simulated_gpu.run(*args, status=1).stderr
