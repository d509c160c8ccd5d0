"""The native dispatcher and runner. They are optional: where one cannot be built, its Python fallback runs."""

from glob import glob

from setuptools import Extension, setup

KERNELS = "magi_compiler/kernels/cpu/common"

setup(
    ext_modules=[
        Extension("magi_compiler._native", ["csrc/dispatcher.c"], depends=["csrc/summary.h"], optional=True),
        Extension(
            "magi_compiler._runner",
            ["csrc/runner.cpp"],
            include_dirs=[KERNELS],
            depends=[f"{KERNELS}/abi.h", f"{KERNELS}/storages.h", *sorted(glob("csrc/runner/*.h"))],
            extra_compile_args=["-std=c++17", "-O2", "-g0"],
            optional=True,
        ),
    ]
)
