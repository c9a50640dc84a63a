"""What `cmake --install` and CPack deliver. tests/deploy/bare.sh tries both in a bare system."""

import copy
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

REQUEST = {"prompt": [5, 6, 7], "max_tokens": 8, "seed": 1}


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout


def program_in(prefix, lockstep):
    program = copy.copy(lockstep)
    program.path = prefix / "bin" / "lockstep"
    return program


def test_two_installed_ranks_give_the_builds_bits(prefix, lockstep, checkpoint):
    results = program_in(prefix, lockstep).generate(checkpoint("llama"), [REQUEST], "--tp", 2)
    assert len(results[0]["token_ids"]) == 8
    assert results == lockstep.generate(checkpoint("llama"), [REQUEST])


def test_the_cuda_module_is_sought_under_the_prefix(prefix, lockstep, checkpoint, tmp_path):
    built = {path.name for path in (lockstep.build / "lib").glob("liblockstep_[cn]*.so")}
    if not built:
        pytest.skip("this build has no CUDA back end")
    assert {path.name for path in (prefix / "lib" / "lockstep").iterdir()} == {
        *built,
        "liblockstep_grammar.so",
        "libllguidance.so",
    }

    damaged = shutil.copytree(prefix, tmp_path / "damaged")
    (damaged / "lib" / "lockstep" / "liblockstep_cuda.so").write_text("damaged")
    args = ["generate", checkpoint("llama"), "Hi", "--device", "cuda"]
    assert f"cannot load {damaged}/" in program_in(damaged, lockstep).run(*args, status=1).stderr


def test_the_public_proto_compiles_where_it_is_installed(prefix, tmp_path):
    folder = prefix / "share" / "lockstep" / "proto"
    output_of("protoc-c", f"-I{folder}", f"--c_out={tmp_path}", "lockstep/v1/lockstep.proto")
    assert "lockstep.v1" in (tmp_path / "lockstep" / "v1" / "lockstep.pb-c.c").read_text()


def test_the_manual_page_has_every_command_and_flag(prefix, flags):
    page = (prefix / "share" / "man" / "man1" / "lockstep.1").read_text().replace("\\-", "-")
    assert re.findall(r"^\.SS lockstep (\w+)", page, re.MULTILINE) == list(flags)
    headings = re.findall(r"^\.TP\n\\fB(-.*?)\\fR", page, re.MULTILINE)
    assert {name for line in headings for name in line.split(", ")} == set().union(*flags.values())


def test_the_python_package_has_the_programs_version(lockstep):
    project = Path(__file__).resolve().parents[3] / "python" / "pyproject.toml"
    version = lockstep.run("--version").stdout.split()[1]
    assert f'\nversion = "{version}"\n' in project.read_text()


def test_the_debian_package_needs_mpirun_and_no_cuda(lockstep, tmp_path):
    if not (shutil.which("dpkg-shlibdeps") and shutil.which("file")):
        pytest.skip("needs the Debian packages dpkg-dev and file")
    config = lockstep.build / "CPackConfig.cmake"
    output_of("cpack", "--config", config, "-B", tmp_path, "-DCPACK_DEBIAN_COMPRESSION_TYPE=gzip")
    [package] = tmp_path.glob("*.deb")
    depends = output_of("dpkg-deb", "--field", package, "Depends")
    assert re.search("openmpi-bin.*libzmq", depends) and not re.search("cuda|cublas|nccl", depends)
    version = output_of("dpkg-deb", "--field", package, "Version").strip()
    assert lockstep.run("--version").stdout.startswith(f"lockstep {version} ")
