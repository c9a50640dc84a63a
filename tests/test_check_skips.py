"""CI's check for skipped tests, on reports that pytest and ctest really write."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

CHECK = Path(__file__).resolve().parents[1] / ".ci" / "check_skips.py"
PYTHON_TESTS = {
    "test_a.py": """
import pytest
def test_passes(): pass
def test_gpu(): pytest.skip("needs a GPU (--device cuda)")
def test_memory(): pytest.skip("the sanitizer keeps freed memory for a while")
def test_hub(): pytest.skip("the hub is down")
@pytest.mark.xfail(reason="known")
def test_known(): assert False
""",
    "test_b.py": "import pytest\npytest.importorskip('absent', reason='no PyTorch')\n",
}
UNIT_TESTS = """
add_test(passes true)
add_test(kernels-cuda false)
add_test(other false)
set_tests_properties(kernels-cuda other PROPERTIES SKIP_RETURN_CODE 1)
add_test(off true)
set_tests_properties(off PROPERTIES DISABLED ON)
add_test(partly printf "[  SKIPPED ] a_case\\\\n[  SKIPPED ] 1 test(s), listed below:\\\\n")
"""


def check(*args):
    return subprocess.run([sys.executable, CHECK, *args], capture_output=True, text=True)


def refused(*args):
    """The names of the tests whose skips fail the check."""
    done = check(*args)
    names = [line.split(": ")[1].removeprefix("skipped ") for line in done.stderr.splitlines()[:-1]]
    assert done.returncode == bool(names), done.stderr
    return sorted(names)


def test_skips_in_pytest(tmp_path):
    for name, text in PYTHON_TESTS.items():
        (tmp_path / name).write_text(text)

    def report(name, *args):
        command = [sys.executable, "-m", "pytest", "--junitxml", name, *args]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / name

    whole = report("e2e.xml")
    assert refused(whole) == ["test_b", "test_hub", "test_known", "test_memory"]
    assert "no PyTorch" in check(whole).stderr
    assert "test_memory" not in refused(whole.rename(tmp_path / "e2e-sanitized.xml"))
    assert refused(report("e2e.xml", "test_a.py", "-k", "passes or gpu")) == []
    assert refused(report("e2e.xml", "test_a.py", "-k", "gpu")) == ["no test ran"]


def test_skips_in_ctest(tmp_path):
    (tmp_path / "CTestTestfile.cmake").write_text(UNIT_TESTS)
    report = tmp_path / "unit.xml"
    subprocess.run(["ctest", "--output-junit", report], cwd=tmp_path, check=True)
    assert refused(report) == ["kernels-cuda", "off", "other", "partly"]
    assert refused("--lacks", "gpu", report) == ["off", "other", "partly"]


def test_a_missing_report_fails(tmp_path):
    done = check(tmp_path / "*.xml")
    assert done.returncode == 1 and "cannot read" in done.stderr
