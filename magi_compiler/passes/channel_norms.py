"""Making a call site of `F.normalize` over an image's channels on a GPU, as video autoencoders write their RMS norm.

Its kernel fuses the scales, the bias and the activation that follow. Before a causal convolution it also does the
`cat` with the cached frames, and copies out the frames to be cached next. Inductor would take three launches.
"""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import fx, shapes
from magi_compiler._torch.dynamo import eager_layouts
from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import add_pure, are_like
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import arguments_of, sizes_of, value_of
from magi_compiler.kernels.operations import ChannelNormOptions
from magi_compiler.passes import fusion, norm_inputs
from magi_compiler.passes.convolution_prologue import APPENDED, before_cast, end_of
from magi_compiler.passes.site_ops import site_op

_NORMALIZE = {"input": None, "p": 2, "dim": 1, "eps": 1e-12, "out": None}
_ALL = slice(None)


@dataclass
class _Affine:
    """What follows the norm: `activation(normalised * scale * weight + bias)`, which `value` computes."""

    value: Node
    scale: float = 1.0
    weight: Node | None = None
    bias: Node | None = None
    activation: str = "none"


def replace(graph: Graph, node: Node) -> None:
    """Replace this call of `F.normalize` with a site, if it is one that the site takes and that gains from it."""
    if (image := _image_of(node)) is None:
        return
    found = _affine_after(node, image)
    value = found.value
    is_unchanged = value is node or not fusion.written_between(node, value)
    if not (is_unchanged and are_like(image, value) and norm_inputs.saves_a_move(image, value)):
        return
    appended = value.meta.get(APPENDED)
    copy = _copy_of_last_frames(appended.new if appended else value)
    if appended and not (appended.old.op == "placeholder" and _planar_order(appended.old)):
        appended = None
    options = ChannelNormOptions(arguments_of(node, _NORMALIZE)["eps"], found.scale, found.activation)
    if appended:
        options = options._replace(zero_frames=appended.zeros)
    if copy:
        options = options._replace(last_frames=sizes_of(copy)[2], last_order=_planar_order(copy))
    with graph.inserting_before(value):
        x, offset = norm_inputs.moved_and_offset(graph, image, value)
        weight, bias = (each and add_pure(graph, "flatten", each) for each in (found.weight, found.bias))
        operands = (x, weight, bias, offset, appended and appended.old)
        results = add_pure(graph, site_op("channel_norm"), *operands, options.to_text())
        whole, last = (add_pure(graph, operator.getitem, results, position) for position in range(2))
        normalised = add_pure(graph, end_of, whole, x) if appended else whole
        value.replace_all_uses_with(convolutions.channels_to_first(graph, normalised, value_of(value)))
    if appended:
        appended.whole.replace_all_uses_with(whole)
    if copy:
        fusion.replace(copy, last)


def _image_of(norm: Node) -> Node | None:
    """The image, before any cast to float32, if this is the 2-norm over its channels on a GPU. Otherwise None.

    The site does not take a norm in float16, which overflows in eager, and whose epsilon is 0 there.
    """
    given, dtype = arguments_of(norm, _NORMALIZE), value_of(norm).dtype
    is_usual = (given["p"], given["dim"], type(given["eps"]), given["out"]) == (2, 1, float, None)
    if not (is_usual and are_like(norm, norm) and value_of(norm).is_cuda and dtype != torch.float16):
        return None
    sizes = sizes_of(norm)
    if len(sizes) < 4 or type(sizes[1]) is not int or not sizes[1]:
        return None
    image = before_cast(given["input"], norm) if dtype == torch.float32 else given["input"]
    return image if are_like(image, image) else None


def _affine_after(norm: Node, image: Node) -> _Affine:
    """Follow the norm's result for as long as it has one user, which can be fused into the kernel."""
    found = _Affine(norm)
    while found.activation == "none" and len(found.value.users) == 1:
        (node,) = found.value.users
        is_next = node.args[:1] == (found.value,) and effects_of(node).is_pure and are_like(image, node)
        if not (is_next and sizes_of(node) == sizes_of(norm) and _take(found, node, image)):
            break
        found.value = node
    return found


def _take(found: _Affine, node: Node, image: Node) -> bool:
    """Add the node's scale, bias, cast or activation to `found`, and return whether it was one that can be fused."""
    other = node.args[-1]
    if (name := fusion.activation_name(node)) is not None:
        found.activation = name
    elif node.target not in (operator.mul, operator.add) or found.bias is not None:
        return effects_of(node).ops == (fx.CAST,)
    elif isinstance(other, int | float) and node.target is operator.mul:
        found.scale *= other
    elif not (isinstance(other, Node) and _is_vector(other, image)):
        return isinstance(other, int | float) and other == 0
    elif node.target is operator.add:
        found.bias = other
    elif found.weight is None:
        found.weight = other
    else:
        return False
    return True


def _is_vector(node: Node, image: Node) -> bool:
    """Whether the node has one number for each of the image's channels, in the image's dtype."""
    if not are_like(image, node):
        return False
    sizes = [1, sizes_of(image)[1], *[1] * (value_of(image).dim() - 2)]
    return sizes_of(node) in (sizes, sizes[1:])


def _copy_of_last_frames(video: Node) -> Node | None:
    """A node that computes `video[:, :, -count:].clone()`, with a static number of frames, if there is one."""
    for view in (each for each in video.users if each.target is operator.getitem):
        match view.args[1], list(view.users):
            case (images, channels, slice(start=int(start), stop=None, step=None), *sides), [copy] if start < 0:
                is_copy = copy.target == "clone" and all(each == _ALL for each in (images, channels, *sides))
                is_static = is_copy and _planar_order(copy) and type(count := sizes_of(copy)[2]) is int and count > 0
                if is_static and not fusion.written_between(video, copy):
                    return copy
    return None


def _planar_order(video: Node) -> tuple[int, ...]:
    """The order of the video's dims in memory, if each channel of each frame is dense. Otherwise it is empty."""
    value = value_of(video)
    for order in ((0, 1, 2, 3, 4), (0, 2, 1, 3, 4)) if value.dim() == 5 else ():
        if eager_layouts.order_of(value) == [dim for dim in order if shapes.guess(value.shape[dim]) > 1]:
            return order
    return ()
