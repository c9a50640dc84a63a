"""One server for the tests that need no flags of their own, and a way to start others."""

import json

import agent_model
import api_server
import checkpoints
import pytest
import tokenizers


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its tokenizer adds BOS, and so does its template. Tokens 0 to 255 are the bytes."""
    variant = checkpoints.Variant(hidden=64, heads=2, ffn=128, vocab=2100, positions=16384)
    folder = checkpoints.write(variant, tmp_path_factory.mktemp("model"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", variant.vocab - 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.9, "top_k": 50}))
    return folder


@pytest.fixture(scope="session")
def tokenizer(model):
    return tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))


@pytest.fixture(scope="session")
def start(lockstep, model, tmp_path_factory):
    """`with start(*flags) as server` runs a server of the test's own."""

    def serve(*flags, model=model, **options):
        return api_server.serve(lockstep, model, tmp_path_factory.mktemp("http"), *flags, **options)

    return serve


@pytest.fixture(scope="session")
def server(start, lockstep):
    if lockstep.device != "cpu":
        pytest.skip("a server that stays would keep the GPU from other tests")
    with start("--served-model-name", "org/alias") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return agent_model.write(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent(start, lockstep, agent_folder):
    """A server whose model reasons and calls tools."""
    if lockstep.device != "cpu":
        pytest.skip("a server that stays would keep the GPU from other tests")
    with start("--max-model-len", 2048, model=agent_folder) as server:
        yield server
