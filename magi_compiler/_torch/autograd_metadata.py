"""Reading from AOTAutograd's metadata how a forward and its backward are to be called."""

import dataclasses
from typing import Any, NamedTuple

import torch

from magi_compiler._torch.names import word_in

_SCHEMAS = "torch._functorch._aot_autograd.schemas"
_OWN_MEMORY = (word_in(_SCHEMAS, "non_alias"), word_in(_SCHEMAS, "unsafe_view_alias"))  # kinds of output
_PLAIN = word_in(_SCHEMAS, "PlainTensorMeta")

# The fields that `calling_convention` accounts for, or that do not bear on a call. Any other must be empty or off, so
# that what a later torch adds sends the piece to torch's own loader.
_KNOWN_OF_GRAPH = {
    *("input_info", "output_info", "subclass_inp_meta", "subclass_fw_graph_out_meta", "subclass_tangent_meta"),
    *("num_symints_saved_for_bw", "num_tensors_saved_with_no_vc_check", "deterministic", "keep_input_mutations"),
    *("traced_tangents", "traced_tangents_descs", "traced_tangent_metas", "tangent_source_stack_traces"),
    *("static_input_indices", "compile_id_str", "is_train", "saved_tensor_is_graph_input"),
}
_KNOWN_OF_INPUT = {
    *("is_leaf", "requires_grad", "keep_input_mutations"),
    *("mutates_data", "mutations_hidden_from_autograd", "mutations_under_no_grad_or_inference_mode"),
}
_KNOWN_OF_OUTPUT = {
    *("output_type", "raw_type", "dynamic_dims", "requires_grad", "requires_grad_for_backward", "view_meta_sequence"),
}

GradientLayout = list[int] | str  # strides, or the name of a memory format


class Convention(NamedTuple):
    """The calling convention between a compiled forward and its backward, as plain data.

    Forward returns the piece's outputs, the tensors that it saves, and then numbers such as sizes. Backward takes those
    numbers, those tensors and a gradient for each differentiable output. It returns a gradient or None for each input.
    """

    outputs: int
    checked: int  # the first saved tensors: a write to one of them before backward is an error
    unchecked: int  # the others, which a custom function kept as attributes of its context
    differentiable: list[int]  # positions among the outputs
    layouts: list[GradientLayout]  # the layouts that backward expects of their gradients
    unreached: list[int]  # the inputs that need a gradient and never get one
    is_deterministic: bool
    tensor_inputs: list[int]  # positions among the inputs


class TensorFlags(NamedTuple):
    """Flags that say which inputs and outputs of one of AOTAutograd's graphs are tensors."""

    inputs: list[bool]
    outputs: list[bool]

    @classmethod
    def of(cls, graph: torch.fx.Graph) -> "TensorFlags":
        def are_tensors(values: Any) -> list[bool]:
            return [isinstance(getattr(each, "meta", {}).get("val"), torch.Tensor) for each in values]

        return cls(are_tensors(graph.find_nodes(op="placeholder")), are_tensors(graph.output_node().args[0]))


def calling_convention(meta: Any, forward: TensorFlags, backward: TensorFlags) -> Convention | None:
    """Read the calling convention from AOTAutograd's metadata. Returns None if `Convention` cannot express it.

    The caller has checked that inputs and outputs pass through one for one.
    """
    if not _is_understood(meta):
        return None
    differentiable = [position for position, each in enumerate(meta.output_info) if each.requires_grad]
    layouts = [_layout(each.memory_format) for each in meta.subclass_tangent_meta]
    outputs, numbers = len(meta.output_info), meta.num_symints_saved_for_bw
    unchecked = meta.num_tensors_saved_with_no_vc_check or 0
    tensors = len(forward.outputs) - outputs - numbers
    kinds = [True] * tensors + [False] * numbers
    if (
        None in layouts
        or len(layouts) != len(differentiable)
        or forward.outputs[outputs:] != kinds
        or backward.inputs != [*reversed(kinds), *[True] * len(layouts)]
        or not len(forward.inputs) == len(backward.outputs) == len(meta.input_info)
    ):
        return None
    return Convention(
        outputs,
        tensors - unchecked,
        unchecked,
        differentiable,
        layouts,  # type: ignore[arg-type]
        [index for index, each in enumerate(meta.input_info) if each.requires_grad and not backward.outputs[index]],
        meta.deterministic is not False,
        [position for position, is_tensor in enumerate(forward.inputs) if is_tensor],
    )


def _is_understood(meta: Any) -> bool:
    parts = [*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta, *meta.subclass_tangent_meta]
    return (
        _has_only(meta, _KNOWN_OF_GRAPH)
        and not meta.is_rng_op_functionalized
        and all(type(each).__name__ == _PLAIN for each in parts)
        and all(_has_only(each, _KNOWN_OF_INPUT) for each in meta.input_info)
        and all(_has_only(each, _KNOWN_OF_OUTPUT) and _is_ordinary(each) for each in meta.output_info)
    )


def _has_only(record: Any, known: set[str]) -> bool:
    return not any(getattr(record, field.name) for field in dataclasses.fields(record) if field.name not in known)


def _is_ordinary(output: Any) -> bool:
    """Whether the output aliases no other tensor, and backward takes a gradient for it just if it requires one.

    A view made under `no_grad` still says that it requires a gradient, but backward takes none for it.
    """
    takes_gradient = getattr(output, "requires_grad_for_backward", output.requires_grad)
    return output.output_type.name in _OWN_MEMORY and takes_gradient == output.requires_grad


def _layout(expected: Any) -> GradientLayout | None:
    if expected is None:
        return None
    if expected.memory_format is not None:
        return str(expected.memory_format).removeprefix("torch.")
    overlaps = any(size > 1 and stride == 0 for size, stride in zip(expected.size, expected.stride, strict=True))
    return None if overlaps else list(expected.stride)
