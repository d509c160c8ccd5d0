"""What the package learns of the system that it runs on."""

import subprocess
import sys

import pytest

from magi_compiler import machine


@pytest.mark.parametrize(
    "groups, mount, files, expected",
    [
        ("0::/", "/ cgroup2", {"cpu.max": "200000 100000"}, 2),
        ("0::/", "/ cgroup2", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", "/ cgroup2", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/pod/app", "/pod cgroup2", {"app/cpu.max": "5000 100000", "other/cpu.max": "9 1"}, 1),
        ("3:cpu,cpuacct:/box\n0::/", "/box cgroup", {"cpu.cfs_quota_us": "400", "cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", "/ cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100"}, 64),
        ("", "/ tmpfs", {}, 64),
    ],
)
def test_a_containers_quota_limits_the_compilers(groups, mount, files, expected, tmp_path, monkeypatch):
    root, kind = mount.split()
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 {root} {tmp_path / 'fs'} rw shared:4 - {kind} cgroup rw\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cores() == expected


def test_an_unsupported_system_gets_one_clear_message():
    code = "import sys; sys.platform = 'win32'; import magi_compiler"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: magi_compiler does not support this system (win32)" in errors and "WSL" in errors
