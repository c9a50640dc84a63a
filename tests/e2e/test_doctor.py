"""`lockstep doctor`, on this host and against a fake driver, a simulated GPU and a fake mpirun."""

import copy
import os
import re
import shutil
import tempfile
import time

import psutil
import pytest

pytestmark = pytest.mark.cpu
HOST = ["host memory", "/dev/shm", "open files", "locked memory"]


def findings(stdout):
    """By check: its grade, and its words with any remedy."""
    found = {}
    for line in stdout.split("\n\n")[0].splitlines():
        grade, check, words = line[:9].strip(), line[9:24].strip(), line[24:]
        if check == "what to do:":
            found[list(found)[-1]][1] += f" => {words}"
        else:
            found[check] = [grade, words]
    for grade, words in found.values():
        assert grade in ("ok", "skipped", "warning", "FAILED"), stdout
        assert (" => " in words) == (grade in ("warning", "FAILED")), stdout
    return found


def failures(found):
    return [check for check, (grade, _) in found.items() if grade == "FAILED"]


def variant(lockstep, name):
    program = copy.copy(lockstep)
    program.path = lockstep.build / "testbin" / f"lockstep-{name}"
    return program


def processes_under(scratch):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("TMPDIR", "").startswith(str(scratch))
    ]


def wait_for(what, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"no sign of {what}"
        time.sleep(0.01)


@pytest.fixture
def scratch():
    """A TMPDIR, by which the test checks that nothing is left behind."""
    with tempfile.TemporaryDirectory(prefix="lks-", dir="/tmp") as folder:
        yield folder
        wait_for("the last file going", lambda: not os.listdir(folder))
        wait_for("the last process ending", lambda: not processes_under(folder))


@pytest.fixture
def doctor(lockstep, scratch):
    def run(*flags, status, program=lockstep, prefix=(), **env):
        env |= {"TMPDIR": scratch, "CUDA_VISIBLE_DEVICES": ""}
        done = program.run("doctor", *flags, env=env, prefix=prefix, status=status)
        found = findings(done.stdout)
        assert bool(failures(found)) == (status == 1) == ("can run --tp" not in done.stdout)
        return found

    return run


@pytest.fixture
def gpu_doctor(lockstep, doctor):
    def run(*flags, **options):
        fakes = {"LD_LIBRARY_PATH": lockstep.build / "testbin" / "fake-driver", "SIMULATED_GPUS": 2}
        program = variant(lockstep, "simulated-gpu")
        return doctor("--device", "cuda", *flags, program=program, **fakes | options)

    return run


@pytest.fixture
def fake_mpirun(tmp_path):
    """Returns a PATH whose mpirun is a script."""

    def write(script):
        (tmp_path / "mpirun").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "mpirun").chmod(0o755)
        return f"{tmp_path}:{os.environ['PATH']}"

    return write


def test_a_host_without_a_gpu_passes_even_with_a_warning(doctor):
    found = doctor("--tp", 3, status=0, prefix=["prlimit", "--nofile=1000:2000"])
    assert list(found) == ["build", "GPUs", *HOST, "mpirun", "MPI"]
    assert found["GPUs"][0] == "skipped"
    assert found["open files"][0] == "warning" and "at most 2000," in found["open files"][1]
    assert found["MPI"][1].startswith("3 ranks gave the bits of one")


def test_cuda_that_is_demanded_must_be_there(doctor):
    found = doctor("--device", "cuda", status=1, PATH="/nonexistent")
    assert failures(found)[0] in ("device", "driver")
    assert "not on PATH" in found["mpirun"][1]


@pytest.mark.slow
def test_a_healthy_gpu_host(gpu_doctor):
    found = gpu_doctor(status=0)
    gpus = ["driver", "GPU 0", "GPU 1", "peer access"]
    on_cuda = ["CUDA", "NCCL", "peer memory", "paths"]
    assert list(found) == ["build", *gpus, *HOST, "mpirun", "MPI", *on_cuda]
    assert {found[check][0] for check in [*gpus, *on_cuda]} == {"ok"}
    assert found["driver"][1] == "supports CUDA up to 12.4, and shows 2 GPUs"
    assert found["GPU 1"][1] == "Fake H100, compute capability 9.5, 79.0 of 80.0 GiB free"
    assert found["NCCL"][1].startswith("2 ranks")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "paths"), [("", ["one-shot", "two-shot", "all-reduce"]), ("unmapped", ["all-reduce"])]
)
def test_the_paths_that_work_are_timed(lockstep, fault, paths):
    env = {"LD_LIBRARY_PATH": lockstep.build / "testbin" / "fake-driver", "SIMULATED_GPUS": 2}
    program = variant(lockstep, "simulated-gpu")
    done = program.run("doctor", "--device", "cuda", env=env | {"SIMULATED_PEERS": fault})
    assert findings(done.stdout)["peer memory"][0] == ("warning" if fault else "ok")
    _, heading, *rows = map(str.split, done.stdout.split("\n\n")[1].splitlines())
    assert heading == ["rows", *paths] and rows
    for i, (count, *times) in enumerate(rows):
        (chosen,) = (time for time in times if time.endswith("*"))
        assert int(count) == 2**i
        assert float(chosen[:-1]) == min(float(time.strip("*")) for time in times if time != "-")


RETAIN = "FAKE_cuDevicePrimaryCtxRetain"
# The fake's settings and the flags: the grade, the check, and a pattern for its words and remedy.
DRIVERS = {
    "FAKE_cuInit=34": ("FAILED", "driver", r"cuInit gave error 34 \(its text\).*stubs"),
    "FAKE_cuInit=100": ("FAILED", "driver", "CUDA_VISIBLE_DEVICES"),
    "FAKE_cuInit=802": ("FAILED", "driver", "nvidia-fabricmanager"),
    "FAKE_cuInit=803": ("FAILED", "driver", "reboot if the driver was upgraded"),
    "FAKE_cuInit=804": ("FAILED", "driver", "cuda/compat"),
    "FAKE_cuDeviceGetCount=1234": ("FAILED", "driver", "has no name.*dmesg"),
    "FAKE_cuInit=hangs --timeout=1": ("FAILED", "driver", "no answer in 1 s.*dmesg"),
    "FAKE_cuMemGetInfo_v2=crashes": ("FAILED", "driver", "killed by signal"),
    "FAKE_VERSION=11080": ("FAILED", "driver", "up to 11.8.*CUDA 12"),
    "--tp=3": ("FAILED", "GPUs", "--tp 3 needs more than the 2.*--share-gpu"),
    "FAKE_GPUS=0": ("FAILED", "GPUs", "more than the 0"),
    "FAKE_MAJOR=7": ("FAILED", "GPU 1", "capability 7.5.*Ampere"),
    "FAKE_MAJOR=7 --tp=1": ("ok", "GPU 0", "9.5"),
    "FAKE_NAME=A100": ("FAILED", "GPU 1", "A100 may not give the bits of Fake H100"),
    f"{RETAIN}=2": ("FAILED", "GPU 1", "error 2.*stop the programs"),
    f"{RETAIN}=46": ("FAILED", "GPU 1", "compute mode"),
    f"{RETAIN}=214": ("FAILED", "GPU 1", "ECC"),
    "FAKE_MODE=3": ("ok", "GPU 1", "Fake H100"),
    "FAKE_MODE=3 FAKE_GPUS=1 --tp=2 --share-gpu": ("FAILED", "GPU 0", "one process at a time"),
    "FAKE_FREE_GIB=71": ("warning", "GPU 1", "only 71.0 of 80.0 GiB"),
    "FAKE_PEERS=0 FAKE_GPUS=3": ("warning", "peer access", "between GPUs 0-2, 1-2 =>"),
    "FAKE_GPUS=16": ("ok", "peer access", "all 8 GPUs"),
}


@pytest.mark.parametrize("case", DRIVERS)
def test_what_the_driver_shows(gpu_doctor, case):
    """With no mpirun, which spares each case the ranks."""
    grade, check, pattern = DRIVERS[case]
    flags = [word for word in case.split() if word.startswith("--")]
    env = dict(word.split("=") for word in case.split() if word not in flags)
    found = gpu_doctor(*flags, status=1, PATH="/nonexistent", **env)
    assert found[check][0] == grade and re.search(pattern, found[check][1])
    assert failures(found) == [check] * (grade == "FAILED") + ["mpirun"]
    assert found["MPI"][0] == found["CUDA, NCCL"][0] == "skipped"


def test_a_driver_library_that_does_not_load(gpu_doctor, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    found = gpu_doctor(status=1, PATH="/nonexistent", LD_LIBRARY_PATH=tmp_path)
    assert re.search("libcuda.so.1.* => install NVIDIA's driver", found["driver"][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "check", "pattern"),
    [
        ({"SIMULATED_GPUS": 0}, "CUDA", "this host shows 0"),
        ({"SIMULATED_NCCL": "fails"}, "NCCL", "rank .*simulated NCCL failed.* => .*NCCL_DEBUG"),
    ],
    ids=["CUDA", "NCCL"],
)
def test_a_fault_on_the_gpu_is_not_blamed_on_mpi(gpu_doctor, setting, check, pattern):
    found = gpu_doctor(status=1, **setting)
    assert failures(found) == [check] and re.search(pattern, found[check][1])


@pytest.mark.parametrize(
    ("script", "seconds", "check", "cause"),
    [
        pytest.param("exit 3", 60, "mpirun", "status 3", id="fails"),
        pytest.param(
            "trap '' TERM; sleep 600",
            1,
            "mpirun",
            "no answer in 1 s",
            id="hangs",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            f'case "$*" in *"-np 1 "*) exec {shutil.which("mpirun")} "$@";; esac; exit 4',
            60,
            "MPI",
            "status 4",
            id="starts only one rank",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_broken_mpirun(doctor, fake_mpirun, script, seconds, check, cause):
    found = doctor("--timeout", seconds, status=1, PATH=fake_mpirun(script))
    assert failures(found) == [check] and cause in found[check][1]


@pytest.mark.slow
def test_sums_in_another_order_are_noticed(lockstep, doctor):
    found = doctor(status=1, program=variant(lockstep, "wrong-order"))
    assert failures(found) == ["MPI"] and "other bits" in found["MPI"][1]


@pytest.mark.slow
def test_ranks_that_hang_in_nccl_end_with_the_doctor(lockstep, scratch):
    env = {"TMPDIR": scratch, "SIMULATED_NCCL": "hangs", "FAKE_GPUS": 1}
    env["LD_LIBRARY_PATH"] = lockstep.build / "testbin" / "fake-driver"
    flags = ["--device", "cuda", "--tp", 2, "--share-gpu"]
    with variant(lockstep, "simulated-gpu").start("doctor", *flags, env=env) as process:
        try:
            assert any(line.split()[:2] == ["ok", "CUDA"] for line in process.stdout)
            wait_for("the ranks", lambda: len(processes_under(f"{scratch}/lockstep-")) == 3)
        finally:
            process.kill()


def test_it_does_not_run_under_mpirun(lockstep):
    job = {f"OMPI_COMM_WORLD_{name}": 1 for name in ("SIZE", "LOCAL_SIZE")}
    done = lockstep.run("doctor", env=job | {"OMPI_COMM_WORLD_RANK": 0}, status=2)
    assert "without mpirun" in done.stderr
