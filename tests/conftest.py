import functools
import logging
import os
import sys

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # test processes run side by side, and must not spin

import emulated
import pytest
import torch
from simulator import Simulator
from support import Project, copy_of_source, install, kernel_libraries, require_programs, run

from magi_compiler import config as config_module
from magi_compiler import switches
from magi_compiler.runtime import dispatch
from magi_compiler.runtime.cuda import devices


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Nothing under test may reach the user's caches, whichever fixture it uses."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MAGI_COMPILE_", "TORCH_COMPILE_"))]:
            patch.delenv(name)
        patch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(tmp_path_factory.mktemp("session-cache")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def no_structured_logs():
    """Pytest gives every logger a handler, and torch then prints each graph that it compiles into this one."""
    logging.getLogger("torch.__trace").handlers = _NoHandlers()


class _NoHandlers(list):
    def append(self, handler):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test starts with default settings, an empty cache, and the eager backend unless it asks for `inductor`."""
    monkeypatch.setattr(config_module._Global, "config", None)
    monkeypatch.setattr(config_module.Live, "log_shapes", False)
    monkeypatch.setattr(switches._Chosen, "value", None)
    monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "eager")
    torch.manual_seed(0)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def precompiled_header():
    """Built once and shared, it takes about two seconds off every kernel build in this process."""
    from magi_compiler._torch.inductor import codegen
    from magi_compiler.backends.inductor.cpp import toolchain

    with codegen.settings({}, trust_cpu_flags=True):
        command = codegen.compiler_command()
    toolchain.start_header(command)
    assert toolchain._headers[command].process.wait() == 0


@pytest.fixture
def inductor(cache, monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):  # those build little C++, if any
        request.getfixturevalue("precompiled_header")
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")


@pytest.fixture(params=["eager", "inductor"])
def backend(request, cache):
    if request.param == "inductor":
        request.getfixturevalue("inductor")
    return request.param


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["native", "python"])
def dispatcher(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(dispatch, "native", lambda: None)
    elif dispatch.native() is None:
        assert not os.environ.get("CI"), "the native dispatcher was not built"
        pytest.skip("the native dispatcher was not built")
    return request.param


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The same test runs on the simulator and on a real device. `where` is the device to put tensors on."""
    if request.param == "cuda":
        return devices.find("cuda:0")
    simulator = Simulator()
    monkeypatch.setattr(devices, "find", lambda name: simulator)
    return simulator


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder into which a wheel has been installed. The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", copy_of_source(folder))
    return install(next((folder / "dist").glob("*.whl")), folder / "site")


_WIDTHS = {16: ("-DMAGI_LANES=16", "-Wno-psabi"), 8: ("-mno-avx512f",), 4: ("-mno-avx",)}
_BUILDS = [
    *(pytest.param(lanes, id=f"{lanes} lanes") for lanes in _WIDTHS),
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("clang", "aarch64", "emulated")),
]


@pytest.fixture(params=_BUILDS)
def library(request):
    """Gives the built libraries of an operation's kernels, for each width of vector and each other compiler."""
    if request.param == "clang":
        require_programs("clang++")
        return functools.cache(lambda operation: kernel_libraries(operation, compiler="clang++"))
    if request.param == "aarch64":
        require_programs(emulated.COMPILER, emulated.EMULATOR)
        return emulated.kernel_libraries
    if request.param == "emulated":  # the bfloat16 and VNNI instructions too
        return functools.cache(lambda operation: kernel_libraries(operation, _WIDTHS[16]))
    own = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    if own == 4 and request.param == 8:
        pytest.skip("this CPU has no AVX2")
    flags = () if request.param == own else _WIDTHS[request.param]
    return functools.cache(lambda operation: kernel_libraries(operation, flags))
