"""Our kernels built for aarch64, and run under QEMU behind the interface of a loaded library.

The program, `kernels/serve_kernels.cpp`, first prints the names of its entry points on one line. A call is then sent as
int64 numbers, with each list after its length: the entry's position, the threads, the parameters, the sizes of the
storages and then their bytes, and a list for each operand: its storage or -1, an offset in bytes, sizes and strides.
The answer is the status in one byte, and the storages as the kernel left them.
"""

import ctypes
import functools
import struct
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from support import TESTS, run

from magi_compiler.kernels import registry

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp", f"-I{sysconfig.get_path('include')}")
_LINKING = ("-static", "-Wl,--unresolved-symbols=ignore-all")  # nothing calls the Python module around the kernels


def kernel_libraries(operation):
    return {source.name: _library(source) for source in registry.sources(operation)}


def _listed(numbers):
    return struct.pack(f"{len(numbers) + 1}q", len(numbers), *numbers)


class Library:
    def __init__(self, source):
        with tempfile.TemporaryDirectory() as folder:
            program, server = Path(folder, "kernels"), TESTS / "kernels" / "serve_kernels.cpp"
            run(COMPILER, *_FLAGS, f'-DKERNELS="{source}"', server, *_LINKING, "-o", program)
            self._process = subprocess.Popen([EMULATOR, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._names = self._process.stdout.readline().decode().split()
        assert self._names, "the emulator did not start"

    def address(self, name):
        return self._names.index(name) if name in self._names else None

    def run(self, address, parameters, threads, *tensors):
        found = (each.untyped_storage() for each in tensors if each is not None)
        storages = {each.data_ptr(): each.nbytes() for each in found}

        def row(tensor):
            if tensor is None:
                return [-1, 0]
            storage = list(storages).index(tensor.untyped_storage().data_ptr())
            return [storage, tensor.storage_offset() * tensor.element_size(), *tensor.shape, *tensor.stride()]

        before = [ctypes.string_at(start, size) for start, size in storages.items()]
        head = struct.pack("3q", address, threads, len(parameters) // 8) + parameters + _listed([*storages.values()])
        rows = [struct.pack("q", len(tensors)), *(_listed(row(each)) for each in tensors)]
        self._process.stdin.write(b"".join([head, *before, *rows]))
        self._process.stdin.flush()
        status = self._process.stdout.read(1)
        assert status, "the emulated kernel crashed"
        for start, size in storages.items():
            ctypes.memmove(start, self._process.stdout.read(size), size)
        return status == b"\0"


_library = functools.cache(Library)
