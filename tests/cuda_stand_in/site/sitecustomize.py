"""Python imports this as it starts. It completes the stand-in as torch and Triton are imported."""

import importlib
import importlib.abc
import importlib.util
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
AFTER = {  # a module, and the function of the stand-in's that is given it
    "torch": ("aten", "install"),
    "triton.backends.nvidia.compiler": ("kernels", "keep_ir_in_cubins"),
    "torch._inductor.runtime.benchmarking": ("kernels", "time_once"),
    "magi_compiler.kernels.cuda.cubins": ("kernels", "check_bounds"),
    "magi_compiler.kernels.cuda.timing": ("kernels", "time_by_launches"),
}


class AfterImport(importlib.abc.MetaPathFinder):
    is_searching = False

    def find_spec(self, name, path, target=None):
        if name not in AFTER or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        execute, (file, function) = spec.loader.exec_module, AFTER[name]

        def exec_module(module):
            execute(module)
            getattr(importlib.import_module(f"{PACKAGE.name}.{file}"), function)(module)

        spec.loader.exec_module = exec_module
        return spec


sys.modules[PACKAGE.name] = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location(PACKAGE.name, PACKAGE / "__init__.py")
)
sys.meta_path.insert(0, AfterImport())
