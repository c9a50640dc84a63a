import json

import pytest
from alone import limits, measure
from common import BUILD, MODEL, MODELS, results


@pytest.fixture
def cpu_run(monkeypatch, tmp_path):
    """The real programs, on the CPU and with the model shrunk."""
    config = json.loads((MODELS / MODEL / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 512}
    config |= {"num_attention_heads": 8, "head_dim": 64, "vocab_size": 4096}
    config |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 1024}
    (tmp_path / MODEL).mkdir()
    (tmp_path / MODEL / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(limits, "WORKLOAD", tmp_path / "chat.tsv")
    figures = results.Results(tmp_path, "test", {"name": "CPU", "uuid": "a"})
    return measure.Run(figures, BUILD.resolve(), "cpu", tmp_path)


@pytest.fixture
def measured(cpu_run):
    """Runs a part, and returns the results as they were saved."""

    def run(part, take):
        cpu_run.attempt(part, take)
        assert not cpu_run.failures
        return results.load(cpu_run.results.folder, "test")

    return run
