"""The interface of a backend, which compiles, saves and loads the subgraphs (*pieces*) of a traced graph."""

import abc
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from magi_compiler import cpu
from magi_compiler.config import CompileConfig
from magi_compiler.kernels.autotune import Tuner

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

    from magi_compiler._torch.shapes import Examples
    from magi_compiler.graph.piece import Piece
    from magi_compiler.recompute.min_cut import SaveOption


class CompileRequest:
    """The argument of a backend's `compile`: one subgraph, and example inputs that record assumptions about sizes."""

    def __init__(self, piece: "Piece") -> None:
        self.piece, self.needs_grad = piece, piece.needs_grad
        self._examples: Examples | None = None

    def module(self) -> "GraphModule":
        """A new copy of the graph, which the backend may change. It returns a tuple."""
        return self.piece.module()

    def example_inputs(self) -> list[Any]:
        """Fake tensors and sizes. Whatever is assumed of a dynamic size, by `int(size)` say, becomes a guard."""
        return list((self._examples or self.new_examples()).values)  # the same each time, or guards would be lost

    def new_examples(self) -> "Examples":
        """Make fresh example inputs, forgetting what has been assumed of the sizes so far."""
        from magi_compiler._torch.shapes import Examples

        self._examples = Examples(self.piece.examples, self.piece.symbols)
        return self._examples

    def assumptions(self) -> str:
        return "True" if self._examples is None else self._examples.assumptions()


class Backend(abc.ABC):
    """Compiles pieces. What runs is always what `load` returns, whether the piece is new or from the cache."""

    version = ""  # enters the cache key beside the class's code: give the version of any library that it drives
    takes_list = False  # whether loaded pieces take one list, which they empty, rather than separate arguments

    def __init__(self, config: CompileConfig, tuner: Tuner) -> None:
        self.config, self.tuner = config, tuner

    def supports(self, node: "Node") -> bool:
        """Whether the backend can compile this node of Dynamo's graph. The others run eagerly, between pieces."""
        return True

    @abc.abstractmethod
    def compile(self, piece: CompileRequest) -> Any:
        """Compile `piece.module()` for inputs like `piece.example_inputs()`. The result goes to `save` alone."""

    @abc.abstractmethod
    def save(self, compiled: Any) -> Any:
        """The compiled piece as bytes or as an `Artifact`. It is called once all the new pieces have been compiled."""

    @abc.abstractmethod
    def load(self, saved: Any) -> Callable[..., Sequence[Any]]:
        """Turn what `save` returned into a function from the piece's inputs to a tuple of its outputs."""

    def custom_ops_in(self, compiled: Any) -> Collection[str]:
        """The custom ops that the compiled code calls besides those of the graph, such as the ops of a backward."""
        return ()

    def extensions_in(self, compiled: Any) -> Collection[str]:
        """The instruction sets beyond x86-64-v4 that the code needs, by their names in `cpu.py`.

        The default is all that this CPU has and `config.cpu_target` allows. A backend must keep within that target.
        """
        return cpu.usable(self.config.cpu_target) & cpu.EXTENSIONS

    def is_portable(self, compiled: Any) -> bool:
        """Whether a piece for one GPU also runs on a like one at another index, and beside another kind of CPU."""
        return False

    def session(self) -> AbstractContextManager[None]:
        """A context that is open from the start of the trace until the last piece is saved."""
        return nullcontext()

    def recomputations(self, piece: CompileRequest) -> "list[SaveOption]":
        """The options for what the piece keeps for backward, the default first. The choice arrives as `Piece.keep`."""
        return []
