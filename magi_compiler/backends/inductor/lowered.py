"""What the Inductor backend stores for a piece: one record, `Lowered`, for every device and direction.

A *plan* is Inductor's wrapper for one graph, as data. The record is stored as an `Artifact`'s `code`. Binary data is in
the artifact's files, to which the record refers by name.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from magi_compiler._torch.autograd_metadata import Convention
from magi_compiler._torch.cuda_launch import GpuWork
from magi_compiler._torch.generated import WRAPPER_NAMES
from magi_compiler.runtime.absent_gradients import Flow
from magi_compiler.runtime.plan import Plan


class StoredSite(NamedTuple):
    kind: str  # its row in `kernels/sites/__init__.py`
    options: str


class StoredConstant(NamedTuple):
    file: str
    layout: str  # the source of (dtype, sizes, strides)
    is_on_gpu: bool


class LoweredGraph(NamedTuple):
    """One compiled forward or backward: its plan, and the kernels, autotuned calls and constants that it names."""

    key: str  # Inductor's, by which torch's loader knows the graph
    is_backward: bool
    plan: Plan
    obstacle: str  # why the native runner cannot follow the plan, or empty
    kernels: Mapping[str, str]  # the key of each C++ kernel
    sites: Mapping[str, StoredSite]
    constants: Mapping[str, StoredConstant] = {}
    gpu: GpuWork | None = None
    # What AOTAutograd's wrappers would otherwise do around the graph.
    written: Sequence[int] = ()  # the inputs whose version counters must go up
    disables_autocast: bool = False  # since its casts are built in
    disables_grad: bool = False  # for its `out=` calls

    @property
    def contexts(self) -> list[Any]:
        """The context managers, such as `no_grad`, in which the graph's calls of Python and of ATen must run."""
        wanted = {WRAPPER_NAMES["autocast_disabled"]: self.disables_autocast, torch.no_grad: self.disables_grad}
        return list(filter(wanted.get, wanted))

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "LoweredGraph":
        graph = cls(*data)
        return graph._replace(
            plan=Plan.from_json(graph.plan),
            sites={name: StoredSite(*row) for name, row in graph.sites.items()},
            constants={name: StoredConstant(*row) for name, row in graph.constants.items()},
            gpu=graph.gpu and GpuWork.from_json(graph.gpu),
        )


class RerunRecipe(NamedTuple):
    """The stored facts that a double backward needs to rerun a forward op by op. Inputs are given by position."""

    obstacle: str  # why it may not run twice, or empty
    written: list[int]
    overwritten: list[int]  # the written inputs on whose earlier values the outputs depend
    exposed: list[int]  # the inputs that perhaps only the caller holds, and that backward does not need
    has_budget: bool
    random_ops: bool  # whether it has random ops
    autocast: dict[str, str]  # the dtype for each kind of device where it is on
    attention: list[str]  # the kernels that are allowed


class Training(NamedTuple):
    """The stored facts by which our autograd function joins a compiled forward and its backward."""

    convention: Convention
    flow: Flow  # with an entry for every input, tensor or not
    recipe: RerunRecipe

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Training":
        return cls(Convention(*data[0]), Flow(*data[1]), RerunRecipe(*data[2]))


class TorchLoader(NamedTuple):
    """The fallback: the piece is stored as AOTAutograd's own cache entry, which only torch's loader can load."""

    reason: str  # completes "because ..."
    kernels: dict[str, str]  # the key of each C++ kernel, by the digest of its source
    results_fed: list[list[int]] | None  # `Piece.results_fed` for the inputs that are tensors, if there is a backward


class Lowered(NamedTuple):
    """A compiled piece. Under torch's loader, `graphs` has only the CPU graphs that a plan can express."""

    graphs: Sequence[LoweredGraph]  # forward, then backward if there is one
    training: Training | None = None
    loader: TorchLoader | None = None
    libraries: Sequence[Sequence[str]] = ()  # the keys of the C++ kernels in each of the artifact's libraries
    repeated_ops: Sequence[str] = ()  # the custom ops that backward runs again

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Lowered":
        lowered = cls(**data)
        return lowered._replace(
            graphs=list(map(LoweredGraph.from_json, lowered.graphs)),
            training=lowered.training and Training.from_json(lowered.training),
            loader=lowered.loader and TorchLoader(*lowered.loader),
        )
