"""Finding architectures by name, and building one together with inputs that it accepts.

Each library has a module here with three functions: `names()`, `build(name)`, and `input_makers(model)`, which guesses
at the model's inputs. The first guess that runs eagerly at every size is taken.
"""

import copy
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from architectures.outputs import tensors_in

LIBRARIES = ("transformers", "diffusers", "timm")
SIZES = (0, 1, 2)
_MOST_PARAMETERS = 90_000_000

# It takes a batch size, and by how many steps to raise the length or the resolution, if the model allows that.
InputMaker = Callable[[int, int], dict[str, Any]]


@dataclass
class Subject:
    model: nn.Module
    make_inputs: InputMaker
    batch_only: bool = False  # whether the sizes differ in nothing else

    def inputs(self, size: int) -> dict[str, Any]:
        torch.manual_seed(size)
        return self.make_inputs((2, 3, 5)[size], 0 if self.batch_only else size)


def installed() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name)]


def library(name: str) -> ModuleType:
    return importlib.import_module(f"architectures.from_{name}")


def build(name: str, seed: int = 0, training: bool = False, dtype: torch.dtype = torch.float32) -> Subject:
    """`name` is such as "transformers/bert". Raises if the architecture does not survive shrinking."""
    source, _, architecture = name.partition("/")
    torch.manual_seed(seed)
    with _limited_parameters():
        model = library(source).build(architecture).to(dtype).train(training)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():  # a gate of zeros would hide its whole branch
                parameter.normal_(std=0.02)
        makers = library(source).input_makers(model)
        return _with_inputs(model, (functools.partial(_inputs_in, dtype, each) for each in makers))


def _inputs_in(dtype: torch.dtype, maker: InputMaker, batch: int, steps: int) -> dict[str, Any]:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, maker(batch, steps))


def _with_inputs(model: nn.Module, makers: Iterator[InputMaker]) -> Subject:
    failures = []
    for maker in makers:
        trial = Subject(copy.deepcopy(model), maker)  # the model itself has its first call compiled
        try:
            for size in SIZES:
                _check_usable(trial.model(**trial.inputs(size)))
        except Exception as error:
            failures.append(error)
        else:
            return Subject(model, maker)
    raise failures[0] if failures else ValueError("its inputs are of no known kind")


def _check_usable(output: Any) -> None:
    tensors = [each for each in tensors_in(output).values() if each.is_floating_point()]
    if not any(each.any() for each in tensors) or any(each.isnan().any() for each in tensors):
        raise ValueError("eager's output is empty, zero or NaN")


@contextmanager
def _limited_parameters() -> Iterator[None]:
    """Stop a model that did not shrink before it fills the memory."""
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        total += parameter.numel()
        if total > _MOST_PARAMETERS:
            raise ValueError(f"it has more than {_MOST_PARAMETERS:,} parameters after shrinking")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
