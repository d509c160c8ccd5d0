"""Torch's ways to compile ahead of time, which are the rivals of a restart.

The first process compiles and saves, and the next one loads what was saved. Both then call the result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from decoding import Decoding
from runtimes import AllOutputs, exported
from systems import mark_dynamic, use_opaque_attention

from magi_compiler.demo.workloads import Workload

Positional = Callable[..., Any]  # takes the workload's inputs in order, and returns what `AllOutputs` does


@dataclass(frozen=True)
class Rival:
    save: Callable[[Workload, Path], None]
    load: Callable[[Workload, Path], Positional]
    is_available: Callable[[], bool] = lambda: True

    def start(self, workload: Workload, folder: Path) -> Any:
        """What to call, or None where it does not apply. It compiles only if the folder is not there yet."""
        if not (isinstance(workload.model, torch.nn.Module) and self.is_available()) or isinstance(workload, Decoding):
            return None
        use_opaque_attention(workload)
        if not folder.exists():
            folder.mkdir(parents=True)
            self.save(workload, folder)
        function = self.load(workload, folder)
        return lambda **inputs: function(*inputs.values())


def save_package(workload: Workload, folder: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(exported(workload), package_path=str(folder / "model.pt2"))


def load_package(workload: Workload, folder: Path) -> Positional:
    """The package holds its own copy of the weights."""
    from torch._inductor import aoti_load_package

    return aoti_load_package(str(folder / "model.pt2"))


def _call(module: torch.nn.Module, *inputs: torch.Tensor) -> Any:
    return module(*inputs)


def _dynamic_arguments(workload: Workload) -> tuple[Any, ...]:
    """The marks go on copies of the inputs. From torch 2.14, a loaded function refuses a tensor that has any."""
    workload = replace(workload, inputs={name: each.clone() for name, each in workload.inputs.items()})
    mark_dynamic(workload)
    return AllOutputs(workload), *workload.inputs.values()


def save_function(workload: Workload, folder: Path) -> None:
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(_call, fullgraph=True).aot_compile((_dynamic_arguments(workload), {}))
        compiled.save_compiled_function(str(folder / "function"))


def load_function(workload: Workload, folder: Path) -> Positional:
    with (folder / "function").open("rb") as file:
        function = torch.compiler.load_compiled_function(file)
    module = AllOutputs(workload)
    return lambda *inputs: function(module, *inputs)


def save_source(workload: Workload, folder: Path) -> None:
    with torch.compiler.precompile.capture(
        _call, artifact_path=folder / "code.py", cache_path=folder / "cache"
    ) as call:
        call(*_dynamic_arguments(workload))


def load_source(workload: Workload, folder: Path) -> Positional:
    function = torch.compiler.precompile.load(folder / "code.py", folder / "cache")
    module = AllOutputs(workload)
    return lambda *inputs: function(module, *inputs)


RIVALS = {
    "aoti": Rival(save_package, load_package),
    "aot-compile": Rival(save_function, load_function),
    "precompile": Rival(save_source, load_source, lambda: torch.__version__ >= "2.15"),
}
