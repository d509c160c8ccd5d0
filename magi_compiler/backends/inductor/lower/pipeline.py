"""Lowering one of Inductor's wrappers: the stages in order, and storing the constants and cubins that it needs."""

from collections.abc import Callable, Collection, Sequence

import torch

from magi_compiler._torch import state
from magi_compiler._torch.inductor.codegen import Wrapper
from magi_compiler.backends.inductor.lower import fewer_views, statements
from magi_compiler.backends.inductor.lower.reader import Reader
from magi_compiler.backends.inductor.lower.statements import Unplannable
from magi_compiler.backends.inductor.lowered import LoweredGraph, StoredConstant
from magi_compiler.fingerprint.literals import to_source
from magi_compiler.runtime import plan_memory
from magi_compiler.tensors import flat

KeyOf = Callable[[str, Sequence[str], str], str]  # a C++ kernel's key, given its name, argument types and source


def lower(
    wrapper: Wrapper, key_of: KeyOf, library_kinds: Collection[str], files: dict[str, bytes] | None
) -> LoweredGraph:
    """Lower Inductor's wrapper to data, or raise `Unplannable`. `library_kinds` are the library calls to autotune.

    Constants and cubins are added to `files`. That is None for a graph that torch's loader will load, whose plan then
    runs with the globals of the wrapper.
    """
    if wrapper.obstacle:
        raise Unplannable(wrapper.obstacle)
    # The guards and the glue check what a standalone forward is given. Nothing else checks the inputs of the others.
    parsed = statements.parse(wrapper.source, checks_inputs=wrapper.is_backward or files is None)
    reader = Reader(wrapper, parsed, () if wrapper.gpu else library_kinds, is_standalone=files is not None)
    plan = fewer_views.rewrite(reader.read(), reader.integers)
    plan = plan_memory.place_buffers(plan, reader.integers)
    kernels = {name: key_of(name, *definition) for name, definition in parsed.kernels.items()}
    graph = LoweredGraph(wrapper.key, wrapper.is_backward, plan, reader.obstacle, kernels, reader.sites)
    if files is None:
        return graph
    files.update(wrapper.cubins)
    constants = {name: _stored_constant(tensor, files) for name, tensor in wrapper.constants.items()}
    return graph._replace(constants=constants, gpu=wrapper.gpu)


def _stored_constant(tensor: torch.Tensor, files: dict[str, bytes]) -> StoredConstant:
    if tensor.layout is not torch.strided:
        raise Unplannable(f"it has a constant whose layout is {tensor.layout}")
    file = f"constant {len(files)}"
    files[file] = state.bytes_of(flat(tensor))
    return StoredConstant(file, to_source((tensor.dtype, tuple(tensor.shape), tensor.stride())), tensor.is_cuda)
