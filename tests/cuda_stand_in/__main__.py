"""Build the stand-in driver, and run Python on it with the arguments that follow."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = "libcuda.so.1"


def build(folder, nvidia, includes):
    """Triton's launcher links to more of the driver than it calls here. The rest says "not supported"."""
    named = set(re.findall(r"\bcu[A-Z]\w*", (nvidia / "driver.c").read_text()))
    missing = sorted(named - set(re.findall(r"\w+", (HERE / "driver.c").read_text())))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        rest, built = Path(scratch, "rest.c"), Path(scratch, LIBRARY)
        rest.write_text("".join(f"int {name}() {{ return 801; }}\n" for name in missing))
        flags = ["-O1", "-std=gnu11", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-Wl,-Bsymbolic"]
        subprocess.run(
            ["gcc", *flags, *(f"-I{each}" for each in includes), HERE / "driver.c", rest, "-ldl", "-o", built],
            check=True,
        )
        built.replace(folder / LIBRARY)


def main():
    torch, triton = map(importlib.util.find_spec, ("torch", "triton"))
    if not (torch and triton and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()):
        sys.exit("The stand-in needs a CUDA build of torch, with Triton. Install one: pip install torch==2.14.1")
    nvidia = Path(triton.origin).parent / "backends" / "nvidia"
    # The types must be those of the runtime that torch was built with, whose wheel lacks some headers that Triton has.
    includes = [
        *Path(torch.origin).parents[1].glob("nvidia/cu*/include/driver_types.h"),
        nvidia / "include/driver_types.h",
    ]
    sources = (HERE / "driver.c", nvidia / "driver.c", includes[0])
    version = hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()[:12]
    folder = HERE.parents[1] / "build" / f"cuda-stand-in-{version}"
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        build(folder, nvidia, [each.parent for each in includes])
    variables = {
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),  # its cubins carry their IR, so they must not reach a real cache
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "MAGI_COMPILE_CACHE_ROOT_DIR": str(folder / "magi"),
        "CUBLAS_WORKSPACE_CONFIG": ":4:1",  # 4 KiB, or it would dwarf the tiny models in each count of memory
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1"),
    }
    path = os.pathsep.join([str(HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], {**os.environ, **variables, "PYTHONPATH": path})


main()
