"""Updates a server's weights under traffic, and holds every reply to the weights that it names.

    trials.py LOCKSTEP [--model NAME] [--ways folder,broadcast] [--updates N | --kills N] [flags]

The other flags are the server's. After each update, fixed requests must get the answers and the
fingerprint of a fresh server on those weights. Each token of the traffic is scored again by such a
server, for the weights that its reply names, and must have the same bits. With --kills, a rank or
the trainer is killed before, during or after each update, by --seed.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))
sys.path.insert(1, str(Path(__file__).parents[3] / "python"))

import checkpoints
import psutil
import quantised
import rl_server
import trainers

TINY = checkpoints.Variant(hidden=64, heads=4, head_dim=64, ffn=256, vocab=300)
MODELS = checkpoints.VARIANTS | {"tiny": TINY}
SMALL = ["--max-model-len", 256, "--max-num-seqs", 8, "--max-num-batched-tokens", 64]
SMALL += ["--num-gpu-blocks-override", 128]
PREFIX = list(range(40, 80))  # Every request has it, so a stale page of the cache would be hit.
CLIENTS = 3
WARM_UPDATES = 4  # Memory is measured from here on.


def answers_of(reply):
    return [(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in reply["choices"]]


def probe(server):
    reply = server.complete(prompt=[PREFIX + [1], PREFIX[:5]], max_tokens=4, seed=7)
    return reply["system_fingerprint"], answers_of(reply)


class Traffic:
    """Gathers spans: a version and a fingerprint, all tokens so far, and the last ones' scores."""

    def __init__(self, server, max_tokens, may_refuse):
        self.server, self.max_tokens, self.may_refuse = server, max_tokens, may_refuse
        self.spans, self.counts, self.failures = [], Counter(), []
        self.stopping = False
        self.threads = [threading.Thread(target=self.run, args=(i,)) for i in range(CLIENTS)]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self.stopping = True
        for thread in self.threads:
            thread.join()
        assert not self.failures, self.failures

    def run(self, client):
        chance = random.Random(client)
        while not self.stopping:
            body = {
                "prompt": PREFIX + [chance.randrange(250) for _ in range(chance.randrange(1, 30))],
                "max_tokens": chance.randrange(1, self.max_tokens),
                "seed": chance.randrange(1000),
                "return_weight_versions": True,
            }
            try:
                (self.take_stream if chance.random() < 0.5 else self.take_whole)(body)
            except Exception as error:
                if not self.may_refuse or "503: the server needs weights" not in str(error):
                    self.failures.append(error)
                    return
                self.counts["refused"] += 1
                time.sleep(0.02)

    def take_whole(self, body):
        reply = self.server.complete(**body)
        (choice,), ((tokens, scores),) = reply["choices"], answers_of(reply)
        names = set(self.keep(body, choice, tokens, scores))
        assert not names or reply["system_fingerprint"] == (
            min(names) if len(names) == 1 else "mixed"
        )

    def take_stream(self, body):
        tokens, scores, names = [], [], []
        for event in self.server.stream(**body):
            (choice,) = event["choices"]
            if choice["token_ids"]:
                tokens += choice["token_ids"]
                scores += choice["logprobs"]["token_logprobs"]
                names += [event["system_fingerprint"]] * len(choice["token_ids"])
        assert names == self.keep(body, choice, tokens, scores)

    def keep(self, body, choice, tokens, scores):
        """Returns each token's fingerprint."""
        names = []
        assert choice["finish_reason"] in ("length", *["abort"] * self.may_refuse)
        for span in choice["weight_versions"]:
            start, end = span["start"], span["end"]
            assert start == len(names) < end
            names += [span["fingerprint"]] * (end - start)
            whole = body["prompt"] + tokens[:end]
            self.spans.append((span["version"], span["fingerprint"], whole, scores[start:end]))
        assert len(names) == len(tokens)
        self.counts[choice["finish_reason"]] += 1
        self.counts["mixed"] += len(set(names)) > 1
        return names


def seed_of(version):
    """A version is "UPDATE:SEED"."""
    return 0 if version == "default" else int(version.split(":")[1])


def check_against(fresh, seed, probes, spans):
    """Returns the number of tokens that it scored again."""
    fingerprint, answers = probe(fresh)
    for version, found in probes:
        assert seed_of(version) != seed or found == (fingerprint, answers), version
    own = [span for span in spans if seed_of(span[0]) == seed]
    for first in range(0, len(own), 32):
        part = own[first : first + 32]
        body = {"prompt": [span[2] for span in part], "max_tokens": 1, "prompt_logprobs": 0}
        choices = fresh.post("/v1/completions", body)["choices"]
        for (version, named, tokens, scores), choice in zip(part, choices, strict=True):
            pairs = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
            again = [position[str(token)]["logprob"] for token, position in pairs]
            assert (named, scores) == (fingerprint, again[-len(scores) :]), version
    return sum(len(span[3]) for span in own)


def measure(server):
    """Megabytes on the host and on the GPU, and open files."""
    processes = [psutil.Process(server.process.pid), *server.workers()]
    pids, on_gpu = {process.pid for process in processes}, 0
    with contextlib.suppress(Exception):  # There is no GPU, or no NVML.
        import pynvml

        pynvml.nvmlInit()
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        on_gpu = sum(user.usedGpuMemory for user in users if user.pid in pids)
    on_host = sum(process.memory_info().rss for process in processes)
    return on_host / 1e6, on_gpu / 1e6, sum(process.num_fds() for process in processes)


def choose_trainer(options):
    if "broadcast" not in options.ways:
        return None
    simulated = "simulated" in Path(options.lockstep).name
    return trainers.SimulatedTrainer if simulated else trainers.NcclTrainer


class Trial:
    def __init__(self, server, folders, options):
        self.server, self.folders, self.options = server, folders, options
        self.chance, self.probes, self.counts = random.Random(options.seed), [], Counter()
        self.kind = choose_trainer(options)
        self.trainer = trainers.TrainerProcess(self.kind, server.port)
        self.numbers = itertools.count(1)

    def begin(self, way):
        number = next(self.numbers)
        version = f"{number}:{number % len(self.folders)}"
        self.trainer.begin(way, self.folders[seed_of(version)], version)
        return version

    def update(self, way):
        """Returns its seconds."""
        start, version = time.monotonic(), self.begin(way)
        reply = self.trainer.result()
        assert reply.get("weight_version") == version, reply
        seconds = time.monotonic() - start
        self.probes.append((version, probe(self.server)))
        assert reply["system_fingerprint"] == self.probes[-1][1][0]
        return seconds

    def run_updates(self):
        usage = []
        for _, way in itertools.product(range(self.options.updates), self.options.ways):
            self.update(way)
            usage.append(measure(self.server))
        first, last = usage[min(WARM_UPDATES, len(usage) - 1)], usage[-1]
        print("MB on the host, MB on the GPU, open files:", first, "and then", last)
        # Had each update kept its weights, the first would have grown by much more.
        weights = (self.folders[0] / "model.safetensors").stat().st_size / 1e6
        assert last[0] - first[0] < 3 * weights + 4 and last[1] - first[1] < 8
        assert last[2] - first[2] <= CLIENTS

    def kill(self, victim):
        if victim == "rank":
            self.server.kill_rank(self.chance.randrange(len(self.server.workers())))
        else:
            self.trainer.kill()
            self.trainer = trainers.TrainerProcess(self.kind, self.server.port)

    def settle(self):
        """Returns the version that is served once nothing more will happen, if any is."""
        lasting = ("", "the server needs weights")
        rl_server.wait_until(
            lambda: self.server.why_not_ready().split(":")[0] in lasting, "the server has settled"
        )
        self.server.post("/resume")  # It waits for the operations before it.
        info = self.server.get("/weight_info")
        return None if info["needs_weights"] else info["weight_version"]

    def run_kill(self, way, victim, when):
        seconds = self.update(way)
        old = self.probes[-1][0]
        if when == "before":
            self.kill(victim)
        new = self.begin(way)
        if when == "during":
            time.sleep(self.chance.uniform(0, 1.2 * seconds))
            self.kill(victim)
        told = {} if (when, victim) == ("during", "trainer") else self.trainer.result()
        if when == "after":
            self.kill(victim)
        served = self.settle()
        lost = way == "broadcast" and (when == "during" or (when, victim) == ("after", "rank"))
        assert served in (new, *[old] * ("weight_version" not in told), *[None] * lost), told
        assert served is None or (way, victim, when) != ("broadcast", "rank", "after")
        if served:
            self.probes.append((served, probe(self.server)))
        self.counts[{new: "new weights", old: "old weights", None: "needs weights"}[served]] += 1

    def run_kills(self):
        cases = [*itertools.product(self.options.ways, ("rank", "trainer"), ("before", "after"))]
        cases += 2 * [*itertools.product(self.options.ways, ("rank", "trainer"), ["during"])]
        self.chance.shuffle(cases)
        for case in itertools.islice(itertools.cycle(cases), self.options.kills):
            self.run_kill(*case)
        self.update(self.options.ways[0])
        print("after a kill:", dict(self.counts))


def share_gpu_with_trainer():
    """Returns the server's environment. NCCL must take this process for another host's, and be the
    same release at both ends."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    env = dict(os.environ)
    os.environ["NCCL_HOSTID"] = "trainer"
    with contextlib.suppress(ImportError):
        pytorchs = importlib.import_module("nvidia.nccl").__path__[0]
        env["LD_LIBRARY_PATH"] = f"{pytorchs}/lib:{env.get('LD_LIBRARY_PATH', '')}"
    return env


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("lockstep")
    parser.add_argument(
        "--model", choices=MODELS | quantised.FORMATS, metavar="NAME", default="tiny"
    )
    parser.add_argument("--ways", type=lambda text: text.split(","), default=["folder"])
    parser.add_argument("--updates", type=int, default=20, help="in each way")
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", type=int, default=5, help="sets, which come in turn")
    parser.add_argument("--max-tokens", type=int, default=60)
    parser.add_argument("--tp", type=int, default=1)
    return parser.parse_known_args(argv)


def main(argv):
    options, flags = parse(argv)
    flags = [*SMALL, *flags]
    own = ["--tp", options.tp, "--max-restarts", 1 + options.kills]
    env = share_gpu_with_trainer() if choose_trainer(options) is trainers.NcclTrainer else None
    with tempfile.TemporaryDirectory() as work:
        folders = [Path(work) / str(seed) for seed in range(options.weights)]
        for seed, folder in enumerate(folders):
            if options.model in MODELS:
                checkpoints.write(MODELS[options.model], folder, seed=seed)
            else:
                quantised.write(options.model, folder, seed=seed)
        with rl_server.serve(options.lockstep, folders[0], *flags, *own, env=env) as server:
            trial = Trial(server, folders, options)
            with Traffic(server, options.max_tokens, options.kills > 0) as traffic:
                try:
                    trial.run_kills() if options.kills else trial.run_updates()
                finally:
                    trial.trainer.kill()
        scored = 0
        for seed, folder in enumerate(folders):
            with rl_server.serve(options.lockstep, folder, *flags, updates=False) as fresh:
                scored += check_against(fresh, seed, trial.probes, traffic.spans)
    assert scored > 0
    print(f"{len(trial.probes)} probes and {scored} tokens are right; {dict(traffic.counts)}")


if __name__ == "__main__":
    main(sys.argv[1:])
