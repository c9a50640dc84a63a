"""Trains a small model for five steps with TRL's GRPOTrainer, as it is, in its server mode.

    grpo_trainer.py LOCKSTEP [serve's flags]

The server must then answer as a fresh one does on the trainer's weights. It needs TRL, and the vLLM
from which TRL takes its NCCL code. The trainer and the server share one GPU.
"""

import os
import socket
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1] / "e2e" / "rl"))
sys.path.insert(1, str(Path(__file__).parents[1] / "e2e"))

import checkpoints
import rl_server
import trials

STEPS = 5


def count_vowels(completions, **_):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


def train(model, url, work):
    import datasets
    import transformers
    import trl

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    config = trl.GRPOConfig(
        output_dir=work,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        vllm_group_port=port,
        model_init_kwargs={"dtype": "bfloat16"},
        max_steps=STEPS,
        learning_rate=1e-3,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=16,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        str(model),
        count_vowels,
        config,
        datasets.Dataset.from_dict({"prompt": [f"word number {i} is" for i in range(16)]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(model, pad_token="</s>"),
    )
    trainer.train()
    trainer.vllm_generation.sync_weights()
    print("TRL", trl.__version__, "with vLLM", sys.modules["vllm"].__version__)
    return trainer


def main(lockstep, *flags):
    flags = [*trials.SMALL, "--device", "cuda", "--logprobs-mode", "processed_logprobs", *flags]
    server_env = trials.share_gpu_with_trainer()
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as work:
        model = checkpoints.write("llama-bf16", Path(work) / "model")
        with rl_server.serve(lockstep, model, *flags, env=server_env) as server:
            before = trials.probe(server)
            trainer = train(model, server.url, work)
            after = trials.probe(server)
            assert server.metric("weight_updates_total") == STEPS + 1
        trainer.model.save_pretrained(Path(work) / "trained")
        (Path(work) / "trained" / "model.safetensors").replace(model / "model.safetensors")
        with rl_server.serve(lockstep, model, *flags, updates=False, env=server_env) as fresh:
            assert before[1] != after[1] and after == trials.probe(fresh)
    key = "sampling/sampling_logp_difference/mean"
    gaps = [entry[key] for entry in trainer.state.log_history if key in entry]
    print("the mean gaps between the trainer's and the server's log-probabilities:", gaps)
    assert len(gaps) == STEPS and max(gaps) < 0.1


if __name__ == "__main__":
    main(*sys.argv[1:])
