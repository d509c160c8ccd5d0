"""Triton's kernels: each becomes a real cubin and goes through a real launcher, and then its IR is interpreted."""

import ctypes
import functools
import itertools
import traceback
import types
from ctypes import POINTER, c_char_p, c_int, c_long, c_uint, c_void_p

import numpy as np

from cuda_stand_in import driver, interpreter, ir

_NOT_SUPPORTED = 801
_parse = functools.cache(lambda text: ir.parse(text.decode()))


def keep_ir_in_cubins(compiler):
    """The IR goes behind the cubin, and its offset into the padding of the ELF header."""
    add_stages = compiler.CUDABackend.add_stages

    def add_stages_that_keep_ir(backend, stages, *args):
        add_stages(backend, stages, *args)
        make_ir, make_cubin, kept = stages["ttir"], stages["cubin"], []

        def ir_stage(*args):
            kept.append((module := make_ir(*args)).str_nodebug())
            return module

        def cubin_stage(*args):
            cubin = make_cubin(*args)
            return cubin[:12] + len(cubin).to_bytes(4, "little") + cubin[16:] + kept[0].encode() + b"\0"

        stages.update(ttir=ir_stage, cubin=cubin_stage)

    compiler.CUDABackend.add_stages = add_stages_that_keep_ir


def time_once(benchmarking):
    """Inductor would interpret each candidate hundreds of times."""

    def benchmark_gpu(function, **options):
        function()
        return 1.0

    benchmarking.benchmarker.benchmark_gpu = benchmark_gpu


def time_by_launches(timing):
    """Our autotuner prefers the candidate with the fewest launches. By the clock, no interpreted kernel could win."""
    timed, timing._ROUNDS = timing._timed, 1

    def launches():
        return driver.counter("launches") + driver.counts["aten"] + driver.counts["copies"]

    def counted(trial, filler):
        before = launches()
        _, end = timed(trial, filler)
        count = launches() - before
        return types.SimpleNamespace(elapsed_time=lambda end: count), end

    timing._timed = counted


def check_bounds(cubins):
    """Keep each of our own kernels within its arguments' storages. An allocation of the driver's holds many tensors."""
    launch = cubins.Launcher.__call__

    def checked(launcher, *arguments):
        if not driver.State.computes:
            return launch(launcher, *arguments)
        given = [each.untyped_storage() for each in arguments if hasattr(each, "untyped_storage")]
        token = interpreter.storages.set([range(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in given])
        try:
            return launch(launcher, *arguments)
        finally:
            interpreter.storages.reset(token)

    cubins.Launcher.__call__ = checked


def _arguments(parameters, addresses):
    found = {}
    for number, (name, kind, divisor) in enumerate(parameters):
        dtype = interpreter.dtype_of(kind)
        found[name] = np.frombuffer(ctypes.string_at(addresses[number], dtype.itemsize), dtype).reshape(())
        if divisor > 1 and found[name] % divisor:
            raise interpreter.DeviceFault(interpreter.MISALIGNED)
    return found


def _run(body, arguments, grid, device):
    before = driver.current_device()
    driver.library.cudaSetDevice(device)  # a replay may come from another
    try:
        with np.errstate(all="ignore"):
            for position in itertools.product(*map(range, grid)):
                interpreter.Program(arguments, position, grid).run(body)
    finally:
        driver.library.cudaSetDevice(before)


def _with_work(use, text, grid, addresses):
    """Pass `use` a launch's work and its pointers, and return CUDA's status.

    A fault is the launch's own error, and leaves the device usable. On a GPU it would come later, and be final.
    """
    try:
        parameters, body = _parse(text)
        arguments = _arguments(parameters, addresses)
        pointers = [int(arguments[name]) for name, kind, _ in parameters if kind.is_pointer]
        use(functools.partial(_run, body, arguments, grid, driver.current_device()), pointers)
    except interpreter.DeviceFault as fault:
        return fault.args[0]
    except Exception:
        traceback.print_exc()
        return _NOT_SUPPORTED
    return 0


@ctypes.CFUNCTYPE(c_int, c_char_p, c_uint, c_uint, c_uint, POINTER(c_void_p), c_void_p)
def launch(text, x, y, z, addresses, stream):
    return _with_work(lambda work, pointers: driver.issue(work, stream, pointers), text, (x, y, z), addresses)


@ctypes.CFUNCTYPE(c_int, c_void_p, c_long, c_char_p, c_uint, c_uint, c_uint, POINTER(c_void_p))
def update(graph, position, text, x, y, z, addresses):
    """Give a kernel in a graph another grid and other arguments."""

    def replace(work, pointers):
        node = driver.graphs[graph][position]
        node.run, node.addresses = work, set(filter(None, pointers))

    return _with_work(replace, text, (x, y, z), addresses)
