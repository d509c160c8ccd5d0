"""What the pipeline asks of a backend. Inductor, eager and registered backends all derive from `Backend`."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from magi_compiler.config import CompileConfig
from magi_compiler.runtime.tuning import Tuner

if TYPE_CHECKING:
    from torch.fx import Node

    from magi_compiler.graph.piece import Piece
    from magi_compiler.graph.recompute import Choice


class Backend(abc.ABC):
    """Compiles pieces. What runs is always what `load` returns, whether the piece is new or from the cache."""

    version = ""  # enters the cache key beside the class's code: give the version of any library that it drives
    takes_list = False  # whether loaded pieces take one list, which they empty, rather than separate arguments

    def __init__(self, config: CompileConfig, tuner: Tuner) -> None:
        self.config, self.tuner = config, tuner

    def supports(self, node: "Node") -> bool:
        """Whether it can compile this node of Dynamo's graph. The others run eagerly, between pieces."""
        return True

    @abc.abstractmethod
    def compile(self, piece: "Piece") -> Any:
        """Compile `piece.module()` for inputs like `piece.example_inputs()`. The result goes to `save` alone."""

    @abc.abstractmethod
    def save(self, compiled: Any) -> Any:
        """The compiled piece as bytes or as an `Artifact`. It is called once all the new pieces have been compiled."""

    @abc.abstractmethod
    def load(self, saved: Any) -> Callable[..., Sequence[Any]]:
        """From what `save` returned, a function that takes the piece's inputs and returns a tuple of its outputs."""

    def session(self) -> AbstractContextManager[None]:
        """Held from the start of the trace until the last piece is saved."""
        return nullcontext()

    def recomputations(self, piece: "Piece") -> "list[Choice]":
        """The ways in which it could keep less for backward, its default first. The pick arrives in `piece.keep`."""
        return []
