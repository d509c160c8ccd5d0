"""The runner's team of threads. The cases are in team_cases.cpp, and one that fails either says why or hangs."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, require_programs, run


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("flags", [(), pytest.param(("-fsanitize=thread",), marks=pytest.mark.slow)], ids=str)
def test_tasks_run_once_and_no_thread_spins_for_long_or_is_waited_for(flags, tmp_path):
    require_programs("g++")
    includes = [f"-I{ROOT}/csrc", f"-I{ROOT}/magi_compiler/kernels/cpu/common"]
    source, program = Path(__file__).with_name("team_cases.cpp"), tmp_path / "cases"
    run("g++", "-std=c++17", "-fopenmp", "-pthread", *flags, *includes, source, "-o", program)
    result = subprocess.run([program], capture_output=True, text=True, timeout=120)
    if "FATAL: ThreadSanitizer" in result.stderr:
        pytest.skip("ThreadSanitizer cannot map its memory on this kernel")
    assert (result.stdout, result.stderr) == ("done\n", "")
