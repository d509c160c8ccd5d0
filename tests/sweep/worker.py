"""The sweep's child process. It lives as long as it can, so that imports, the header and the cache are paid for once.

A suite is a module with `names(options)` and `check(name, options)`, which returns a dict for each case.
"""

import faulthandler
import importlib
import multiprocessing
import os
import threading
import traceback
import warnings

_options = _suite = None


def start(options, folder):
    global _options, _suite
    faulthandler.enable()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("MAGI_COMPILE_", "TORCH_COMPILE_"))]:
        del os.environ[name]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.update(
        MAGI_COMPILE_BACKEND=options.backend,
        MAGI_COMPILE_FULLGRAPH="1",  # so that what Dynamo cannot capture is an error, and is counted apart
        MAGI_COMPILE_CACHE_ROOT_DIR=os.path.join(folder, "cache"),
        TORCHINDUCTOR_CACHE_DIR=os.path.join(folder, "inductor"),
        TMPDIR=folder,  # so that a crash leaves nothing behind
    )
    _options, _suite = options, importlib.import_module(f"sweep.{options.suite}")
    warnings.simplefilter("ignore")
    if options.backend == "inductor":
        _precompile_header()


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _precompile_header():
    from magi_compiler._torch.inductor import codegen
    from magi_compiler.backends.inductor.cpp import toolchain

    with codegen.settings({}, trust_cpu_flags=True):
        command = codegen.compiler_command()
    toolchain.start_header(command)
    assert toolchain._headers[command].process.wait() == 0


def names():
    return _suite.names(_options)


def check(name):
    before = sum(os.times()[:4])  # with the C++ compiler's time
    faulthandler.dump_traceback_later(_options.timeout, exit=True)
    try:
        cases = _suite.check(name, _options)
    except Exception:
        cases = [{"case": "the sweep itself", "status": "error", "detail": traceback.format_exc(-4)}]
    finally:
        faulthandler.cancel_dump_traceback_later()
    return {"cases": cases, "cpu_seconds": round(sum(os.times()[:4]) - before, 2)}
