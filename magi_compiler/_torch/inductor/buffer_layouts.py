"""Recording the dtypes, sizes and strides of the buffers in Inductor's generated code, which shows only some."""

from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering

from magi_compiler._torch.patches import HOOK, Patches, Wrap, repair


class BufferLayout(NamedTuple):
    dtype: str  # its name in torch
    sizes: str  # a tuple, written with the names that the generated code has for sizes
    strides: str


Layouts = dict[str, BufferLayout | list[BufferLayout]]  # a list stands for all the results of an op


@repair(HOOK, "test_intermediates_share_an_arena")
def recording(layouts: Layouts) -> Patches:
    """Fill `layouts` when Inductor generates code, since a compiled graph does not describe its buffers."""

    def codegen(original: Any, graph: GraphLowering) -> Any:
        code = original(graph)
        layouts.clear()  # drop those of a graph that was compiled only to be timed
        layouts.update(_layouts_in(graph))
        return code

    yield Wrap(GraphLowering, "codegen", codegen)


def _layouts_in(graph: GraphLowering) -> Layouts:
    def described(dtype: torch.dtype, sizes: Any, strides: Any) -> BufferLayout:
        written = graph.wrapper_code.codegen_python_shape_tuple
        return BufferLayout(str(dtype).removeprefix("torch."), written(sizes), written(strides))

    def of_buffer(buffer: Any) -> BufferLayout | None:
        layout = getattr(buffer, "layout", None)
        return described(layout.dtype, layout.size, layout.stride) if type(layout) is ir.FixedLayout else None

    found: Layouts = {name: described(each.dtype, each.shape, each.stride()) for name, each in graph.constants.items()}
    for name, given in graph.graph_inputs_original.items():
        if (layout := of_buffer(given)) is not None:
            found[name] = layout
    for name, buffer in graph.name_to_buffer.items():
        if not isinstance(buffer, ir.ExternKernel):
            continue
        if (layout := of_buffer(buffer)) is not None:
            found[name] = layout
        elif (results := list(map(of_buffer, getattr(buffer, "outputs", ())))) and all(results):
            found[name] = list(filter(None, results))
    return found
