"""New weights from a folder, and the names that replies give them."""

import dataclasses
import json
import re
import shutil
import socket

import checkpoints
import numpy as np
import pytest
import quantised
import rl_server
import trials
from rl_server import Refused
from test_control import LONG, open_stream, tokens_of

pytestmark = pytest.mark.cpu


@pytest.mark.slow  # and a sanitizer keeps freed memory
@pytest.mark.parametrize(
    "flags", [["--tp", "3"], ["--model", "qwen3_moe-stacked", "--quantization", "fp8"]]
)
def test_updates_under_traffic(lockstep, flags):
    trials.main([str(lockstep.path), "--device", "cpu", "--updates", "6", "--weights", "2", *flags])


def test_a_kept_request_goes_on_with_the_new_weights_and_says_so(server, folders, fresh):
    stream = open_stream(server, temperature=0)
    assert server.update(folders[1], "second")["system_fingerprint"] == fresh[1][0]
    assert server.get("/is_paused")["is_paused"]
    server.post("/resume")
    events = list(stream)
    old, new = events[-1]["choices"][0]["weight_versions"]
    cut, tokens = old["end"], tokens_of(events)
    assert old == {"version": "first", "fingerprint": fresh[0][0], "start": 0, "end": cut}
    assert new == {"version": "second", "fingerprint": fresh[1][0], "start": cut, "end": 200}
    server.post("/reset_prefix_cache")
    again = server.complete(
        prompt=LONG["prompt"] + tokens[:cut], max_tokens=200 - cut, temperature=0
    )
    assert again["choices"][0]["token_ids"] == tokens[cut:]
    assert again["choices"][0]["weight_versions"] is None


CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 200, "ignore_eos": True}


@pytest.mark.parametrize(
    "path, body",
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 200, "ignore_eos": True}),
    ],
)
def test_no_dialect_gives_a_mixed_reply_one_name(server, folders, fresh, path, body):
    server.post("/pause?mode=keep")
    pending = server.send(path, body)
    server.await_open(1)
    server.sample_a_little()
    server.update(folders[1])
    server.post("/resume")
    reply = rl_server.read(pending)
    spans = reply.get("choices", [reply])[0]["weight_versions"]
    assert reply["system_fingerprint"] == "mixed"
    assert [span["fingerprint"] for span in spans] == [fresh[0][0], fresh[1][0]]
    assert spans[1]["version"] == fresh[1][0]


def test_a_queued_request_is_wholly_of_the_new_weights(server, folders, fresh):
    server.post("/pause?mode=keep")
    pending = server.send("/v1/completions", LONG | {"max_tokens": 2, "prompt_logprobs": 0})
    server.await_open(1)
    server.update(folders[1])
    server.post("/resume")
    assert rl_server.read(pending)["system_fingerprint"] == fresh[1][0]


def with_tensors(change):
    def spoil(folder):
        tensors = checkpoints.make_tensors(trials.TINY, 1)
        change(tensors)
        checkpoints.write_weights(folder, tensors)

    return spoil


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def change_rope(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 123.0}))


NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    "spoil, error",
    [
        (shutil.rmtree, "cannot read the folder"),
        (truncate, "the file is truncated"),
        (change_rope, "describes another model"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "adapter"),
        (with_tensors(lambda t: t.pop(DOWN)), f"lacks tensor {DOWN}"),
        (with_tensors(lambda t: t.update({NORM: t[NORM][1:]})), "has shape"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_weights(server, folders, fresh, tmp_path, spoil, error):
    spoil(shutil.copytree(folders[1], tmp_path / "new"))
    with pytest.raises(Refused, match=f"400: .*{error}"):
        server.update(tmp_path / "new", "second")
    assert trials.probe(server) == fresh[0]
    assert server.get("/weight_info")["weight_version"] == "first"


def test_a_bad_value_in_one_ranks_shard_leaves_the_old_weights(start, folders, tmp_path):
    up = "model.layers.1.mlp.up_proj.weight"
    with_tensors(lambda t: t[up][-1].fill(np.nan))(tmp_path)
    with start("--tp", 2, "--quantization", "fp8") as server:
        before = trials.probe(server)
        with pytest.raises(Refused, match="400: rank 1: .* not finite"):
            server.update(tmp_path)
        server.post("/sleep")
        server.post("/wake_up")
        assert trials.probe(server) == before


def test_dummy_weights_can_be_replaced_for_good(start, folders, fresh):
    with start("--load-format", "dummy", "--dtype", "bfloat16") as server:
        server.update(folders[1])
        server.kill_rank()
        assert trials.probe(server) == fresh[1]


def test_weights_that_the_graphs_do_not_fit_get_new_ones(start, folders, tmp_path):
    """Scales that the dtype holds exactly have a quicker kernel, and float16 holds no tiny ones."""
    tiny = shutil.copytree(folders[1], tmp_path / "tiny")
    with_tensors(lambda tensors: tensors[DOWN][0].fill(1.1e-7))(tiny)
    flags = ["--tp", 2, "--quantization", "fp8", "--dtype", "float16", "--log-level", "debug"]
    with start(*flags, model=folders[1]) as server:
        expected = trials.probe(server)
        server.update(folders[1])
        assert "graphs again" not in server.log()
        server.update(tiny)
        server.await_log("graphs again")
        server.update(folders[1])
        assert trials.probe(server) == expected


def test_the_fingerprint_follows_the_matrices_that_have_fp8_activations(start, tmp_path):
    whole = quantised.FORMATS["fp8-block"]
    part = dataclasses.replace(whole, schemes={"o_proj": None} | whole.schemes)
    old, new = quantised.write(whole, tmp_path / "old"), quantised.write(part, tmp_path / "new")
    with start("--activation-dtype", "fp8", model=new) as server:
        expected = trials.probe(server)
    with start("--activation-dtype", "fp8", model=old) as server:
        server.update(new)
        assert trials.probe(server) == expected


def test_larger_weights_are_taken_only_if_they_fit(start, tmp_path):
    """The simulated card has 1,024 MiB, of which 128 stay free. A page takes 16 KiB."""
    small = quantised.FORMATS["fp8-block"]
    large = dataclasses.replace(small, schemes={"mlp": None} | small.schemes)
    old, new = quantised.write(small, tmp_path / "old"), quantised.write(large, tmp_path / "new")
    flags = ["--dtype", "bfloat16", "--enforce-eager", "--gpu-memory-utilization", 1]
    with start(*flags, model=old) as server:
        assert trials.probe(server)[0] != server.update(new)["system_fingerprint"]
    with start(*flags, "--num-gpu-blocks-override", 900 * 64, model=old) as server:
        before = trials.probe(server)
        with pytest.raises(Refused, match="400: the new weights do not fit"):
            server.update(new)
        server.post("/sleep")
        server.post("/wake_up?tags=weights")
        with pytest.raises(Refused, match="400: the new weights do not fit"):
            server.update(new)  # The cache could then not wake.
        server.post("/wake_up")
        assert trials.probe(server) == before
        assert "restarting" not in server.log()


def test_no_recurrent_state_outlives_the_old_weights(start, tmp_path):
    old, new = (
        checkpoints.write(checkpoints.TINY_RECURRENT, tmp_path / str(seed), seed=seed)
        for seed in range(2)
    )
    prompt = checkpoints.prompt_ids(250, 170)  # long enough for its state to be saved

    def ask(server, prompt=prompt, max_tokens=4):
        reply = server.complete(prompt=prompt, max_tokens=max_tokens, temperature=0)
        return trials.answers_of(reply), reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with start(model=old) as server, start(model=new, updates=False) as reference:
        stale, _ = ask(server)
        assert ask(server) == (stale, 128)
        server.update(new)
        assert ask(server) == ask(reference) != (stale, 0)

        # A kept request has begun from a saved state, and has a state of its own.
        server.update(old)
        ask(server)
        stream = open_stream(server, prompt=prompt, max_tokens=80, temperature=0)
        server.update(new)
        assert server.metric("prefix_cache_states") == 0
        server.post("/resume")
        events = list(stream)
        tokens, cut = tokens_of(events), events[-1]["choices"][0]["weight_versions"][0]["end"]
        scored = filter(None, (event["choices"][0]["logprobs"] for event in events))
        scores = [score for logprobs in scored for score in logprobs["token_logprobs"]]
        assert ask(reference, prompt + tokens[:cut], 80 - cut)[0] == [(tokens[cut:], scores[cut:])]
        assert ask(server)[0] == ask(reference)[0]


def test_the_cache_is_empty_by_the_time_that_an_update_is_answered(server, folders):
    """A request that follows in the same write races the server's next turn, so there are many."""

    def encode(path, body, *headers):
        text = json.dumps(body)
        lines = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {len(text)}", *headers]
        return "\r\n".join([*lines, "", text]).encode()

    update = encode("/update_weights_from_disk", {"model_path": str(folders[0])})
    ask = encode("/v1/completions", {"prompt": trials.PREFIX, "max_tokens": 1}, "Connection: close")
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", server.port), rl_server.TIMEOUT) as connection:
            connection.sendall(update + ask)
            with connection.makefile() as replies:
                assert re.findall(r'"cached_tokens": ?(\d+)', replies.read()) == ["0"]


def test_new_workers_follow_no_link_that_has_moved(server, folders, fresh, tmp_path):
    (tmp_path / "latest").symlink_to(folders[1])
    server.update(tmp_path / "latest")
    (tmp_path / "latest").unlink()
    server.kill_rank(1)
    assert trials.probe(server) == fresh[1]


@pytest.mark.parametrize("spoil", [shutil.rmtree, with_tensors(lambda t: t[NORM].fill(1))])
def test_new_workers_serve_no_folder_that_has_changed(server, folders, fresh, tmp_path, spoil):
    server.update(shutil.copytree(folders[1], tmp_path / "new"), "second")
    spoil(tmp_path / "new")
    stream = open_stream(server)
    server.kill_rank()
    rl_server.wait_until(lambda: "needs weights" in server.why_not_ready(), "it has noticed")
    server.post("/resume")
    events = list(stream)
    assert events[-1]["choices"][0]["finish_reason"] == "abort"
    server.update(folders[1])
    assert trials.probe(server) == fresh[1]
    expected = server.complete(**LONG)["choices"][0]["token_ids"]
    assert tokens_of(events) == expected[: len(tokens_of(events))]


@pytest.mark.slow
def test_the_python_helper_sends_a_module(start, tmp_path):
    torch = pytest.importorskip("torch")
    from lockstep.weights import UpdateError, WeightSender

    tied = dataclasses.replace(trials.TINY, tied=True)
    old, new = (checkpoints.write(tied, tmp_path / str(seed), seed=seed) for seed in range(2))
    state = {name: torch.from_numpy(t) for name, t in checkpoints.make_tensors(tied, 1).items()}
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    with start(model=old) as server:
        sender = WeightSender(server.url)
        expected = server.update(new)["system_fingerprint"]
        server.update(old)
        assert sender.through_folder(state, tmp_path / "sent")["system_fingerprint"] == expected
        state["lm_head.weight"] = state["lm_head.weight"] + 1
        with pytest.raises(UpdateError, match="the model being served ties them"):
            sender.through_folder(state, tmp_path / "sent")


@pytest.mark.slow
def test_the_python_helper_sends_what_trainers_hold(server, tmp_path):
    torch = pytest.importorskip("torch")
    from lockstep.weights import WeightSender

    tensors = checkpoints.make_tensors(trials.TINY, 1)
    first, second = (f"model.layers.{i}.input_layernorm.weight" for i in range(2))
    checkpoints.write_weights(tmp_path, tensors | {second: tensors[first]})
    expected = server.update(tmp_path)["system_fingerprint"]

    state = {name: torch.from_numpy(t) for name, t in tensors.items()}
    state |= {second: state[first], "model._extra_state": None}
    wrapped = {
        "module._orig_mod." + name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): tensor
        for name, tensor in state.items()
    }
    sender = WeightSender(server.url)
    assert sender.through_folder(wrapped, tmp_path / "sent")["system_fingerprint"] == expected
    with pytest.raises(ValueError, match="belongs to a PEFT adapter"):
        sender.through_folder(state | {"lm_head.base_layer.weight": state[first]}, tmp_path)
    with pytest.raises(ValueError, match="is a second tensor for"):
        sender.broadcast(wrapped | state)
    with pytest.raises(ValueError, match=f"{first} is sharded or has no data"):
        sender.broadcast(state | {first: state[first].to("meta")})
    assert not server.why_not_ready()
