"""deploy/ names only what the program has. tests/deploy/validate.sh checks each file's syntax."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from openai_api import api_server
from prometheus_client.parser import text_string_to_metric_families

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

DEPLOY = Path(__file__).resolve().parents[3] / "deploy"
TEXTS = {path.name: path.read_text() for path in DEPLOY.rglob("*") if path.is_file()}


def command_lines(text):
    """The command and the arguments of each run of the program, in a shell or in a container."""
    in_shell = re.findall(r"(?<![\w/-])lockstep ([a-z]+) ([^&\n]*)", text.replace("\\\n", " "))
    return in_shell + re.findall(r"args: \[(\w+),(.*?)\]", text, re.DOTALL)


@pytest.mark.parametrize("name", sorted(TEXTS.keys() - {"alerts.yaml", "package.sh"}))
def test_the_commands_flags_and_variables_exist(name, flags):
    # Both make something that is called lockstep.
    text = re.sub(r".*(kubectl create|useradd|install -d).*", "", TEXTS[name])
    lines = command_lines(text)
    assert "serve" in dict(lines)
    for command, arguments in lines:
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", arguments)) <= flags[command]
    for variable in set(re.findall(r"\bLOCKSTEP_(\w+)", text)) - {"CMAKE_ARGS"}:
        assert "--" + variable.lower().replace("_", "-") in flags["serve"]


def is_free(port):
    with socket.socket() as listener, contextlib.suppress(OSError):
        listener.bind(("127.0.0.1", port))
        return True
    return False


@pytest.fixture(scope="module")
def job(lockstep, checkpoint, tmp_path_factory):
    """The Slurm script, with the variables that Slurm would give it, on the loopback interface."""
    home = tmp_path_factory.mktemp("home")
    job_id = next(n for n in range(10000) if is_free(20000 + n))
    env = {
        **os.environ,
        "PATH": f"{lockstep.path.parent}:{os.environ['PATH']}",
        "HOME": str(home),
        "LOCKSTEP_API_KEY": "secret",
        "SLURM_JOB_ID": str(job_id),
        "SLURM_NTASKS": "2",
        "SLURMD_NODENAME": "127.0.0.1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    local = f"--host 127.0.0.1 --port 0 --coordinator 127.0.0.1:{20000 + job_id} --device cpu"
    command = [DEPLOY / "slurm.sh", checkpoint("llama"), "--threads", "1", *local.split()]
    with open(home / "log", "w") as log:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        server = api_server.Server(process, home / "log")
        server.await_listening()
        server.await_log("ready to serve")
        yield server
        process.terminate()
        assert process.wait(api_server.TIMEOUT) == 0, server.log()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_slurm_script_replaces_lost_workers(job):
    def answer():
        request = {"prompt": [5, 6, 7], "max_tokens": 8, "seed": 1, "logprobs": 1}
        reply = job.post(api_server.COMPLETIONS, request, "Authorization: Bearer secret")
        return reply.json()["choices"]

    before = answer()
    job.workers()[0].kill()
    api_server.wait_until(lambda: job.metrics()["worker_restarts_total"], "the loss is noticed")
    api_server.wait_until(lambda: job.get("/ready").status == 200, "new workers are ready")
    assert answer() == before


def test_the_probes_need_no_key(job):
    paths = set(re.findall(r"httpGet: \{path: (.*?),", "".join(TEXTS.values())))
    assert paths and {job.get(path).status for path in paths} == {200}


def test_the_alerts_use_metrics_and_labels_that_exist(job):
    families = text_string_to_metric_families(job.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    rules = re.findall(r"expr: (.*?)\n +(?:for|labels):", TEXTS["alerts.yaml"], re.DOTALL)
    assert len(rules) == TEXTS["alerts.yaml"].count("- alert:") > 0

    for rule in rules:
        labels = {"job"}  # Prometheus adds this one.
        for name, matchers in re.findall(r"(lockstep_\w+)(?:\{(.*?)\})?", rule):
            wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers)).items()
            found = [s for s in samples if s.name == name and wanted <= s.labels.items()]
            assert found, rule
            labels |= found[0].labels.keys()
        for group in re.findall(r"(?:by|without) \((.*?)\)", rule):
            assert set(group.split(", ")) <= labels, rule
