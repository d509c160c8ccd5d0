"""The base class of call sites, and its helpers for autotuning."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import TimedCandidate, Tuner, agreeing, probe
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.operations import Layout
from magi_compiler.kernels.registry import REFERENCE, Kernel, Libraries
from magi_compiler.tensors import memory_span

_REMEMBERED_GEOMETRIES = 1024  # at each site

Function = Callable[..., Any]


class Site(abc.ABC):
    """One call of an operation in compiled code. It is made as that code loads, and autotunes among kernels.

    Its operands are tensors, optional tensors or lists of them. Guards fix their dtypes, their ranks and the weights'
    layouts. If a pass asks for the site, it stands for the op `magi_compiler::<kind>`, which takes those operands and
    lastly a string of options.
    """

    schema: ClassVar[str]  # of that op, without its name
    operation: ClassVar[type]  # the record that its kernels are registered for
    yields_to_modes: ClassVar[bool] = False  # whether `run` calls ATen while a dispatch mode is on

    def __init__(self, options: str, libraries: Libraries, tuner: Tuner) -> None:
        self.options, self.libraries, self.tuner = options, libraries, tuner
        self.by_geometry: dict[tuple[Any, ...], Any] = {}

    @staticmethod
    def meta(*arguments: Any) -> Any:
        """Given all the op's arguments, returns empty tensors with the sizes and strides of its results."""
        raise NotImplementedError

    @abc.abstractmethod
    def function_for(self, *operands: Any) -> Function:
        """The autotuned function for such operands. This runs on every call, so it should only be a look-up.

        A caller may keep a `NativeFunction` for as long as the bit lengths of the operands' sizes stay the same.
        """

    def run(self, *operands: Any) -> Any:
        return self.function_for(*operands)(*operands)

    def autotune(
        self,
        size_class: str,
        functions: Mapping[str, Function],
        make_operands: Callable[[], Sequence[Any]],
        cold: Callable[[str], Iterable[Tensor]] = lambda name: (),
        is_decoding: bool = False,
    ) -> str:
        """The name of the fastest of these eligible functions. The operands are made only if timing is needed.

        `cold` gives the tensors, such as weights, that the named function would not find in the CPU's caches as a
        model runs. They are evicted before each timing.

        With `is_decoding`, our kernel need only be right. It runs at the speed of memory, and timing it while other
        processes hold the cores would store a library's kernel for one thread, which takes twice as long.
        """
        operands = functools.cache(make_operands)

        def trial(name: str, function: Function) -> TimedCandidate:
            is_native = isinstance(getattr(function, "__wrapped__", function), NativeFunction)
            timed = functools.cache(
                lambda: function.reusing_outputs(*operands()) if isinstance(function, NativeFunction) else function
            )
            evict, is_favourite = lambda: self._evict(cold(name)), is_native and is_decoding
            return TimedCandidate(lambda: timed()(*operands()), evict, is_native, is_favourite)

        return self.tuner.choose(size_class, {name: trial(name, function) for name, function in functions.items()})

    def autotune_on_gpu(
        self,
        size_class: str,
        kernels: Mapping[str, Kernel[Any]],
        functions: Mapping[str, Function],
        make_operands: Callable[[], Sequence[Any]],
        handicaps: Mapping[str, float] | None = None,
    ) -> str | None:
        """Like `autotune`, for `functions` that were bound from `kernels`. Only what is timed or wins is loaded.

        Returns None during the capture of a CUDA graph, unless the choice is stored. Run the reference then, and ask
        again on the next call. `handicaps` has factors for the times of candidates with costs that timing misses.
        """
        from magi_compiler.kernels.cuda import timing

        def find_fastest() -> str:
            for name in functions:
                kernels[name].start_loading()
            operands = make_operands()
            loaded = [name for name in functions if kernels[name].load()]
            trials = {name: functools.partial(functions[name], *operands) for name in loaded}
            return timing.fastest(agreeing(trials), handicaps)

        name = self.tuner.choose_on_gpu(size_class, list(functions), find_fastest)
        return name if name is None or kernels[name].load() else REFERENCE

    def tuned_on_part(
        self, geometry: Any, size_class: str, whole: Any, part: Any, make_operands: Callable[[], Sequence[Any]]
    ) -> Function:
        """Autotune a GPU's kernels on `part`, a smaller version of the operation `whole`. Bind the best to `whole`."""
        kernels = registry.offered(whole, self.libraries)
        functions, trials = ({name: kernel.bind(each) for name, kernel in kernels.items()} for each in (whole, part))
        name = self.autotune_on_gpu(size_class, kernels, trials, make_operands)
        return functions[REFERENCE] if name is None else self.remember(geometry, functions[name])  # type: ignore[no-any-return]

    def _evict(self, tensors: Iterable[Tensor]) -> None:
        """Evict tensors from the CPU's caches, through any of our libraries. With none built, the caches stay warm."""
        if (library := next(iter(self.libraries.values()), None)) is not None:
            for tensor in tensors:
                library.evict(*memory_span(tensor))

    def remember(self, geometry: tuple[Any, ...], function: Any) -> Any:
        if len(self.by_geometry) >= _REMEMBERED_GEOMETRIES:
            self.by_geometry.clear()
        self.by_geometry[geometry] = function
        return function


def class_of(size: int) -> int:
    """The start of a size's class: the size rounded down to a power of two."""
    return 1 << (size.bit_length() - 1)


def probe_matrix(rows: int, columns: int, layout: Layout, like: Tensor) -> Tensor:
    return probe((rows, columns), (columns, 1) if layout == "rows" else (1, rows), like.dtype, like.device)
