"""The autograd function that joins a compiled subgraph's forward and backward, without importing AOTAutograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import generated
from magi_compiler._torch.autograd_metadata import GradientLayout
from magi_compiler._torch.first_order import FirstOrderOnly
from magi_compiler._torch.memory import storage_id
from magi_compiler.backends.inductor.load.rerun import CannotRerun, Rerun
from magi_compiler.backends.inductor.load.saved_layouts import SavedLayouts, checks_apart, form_of
from magi_compiler.backends.inductor.lowered import Lowered, LoweredGraph
from magi_compiler.errors import BackwardError
from magi_compiler.runtime.absent_gradients import ZEROS, without_unreached
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.shared_gradients import doubtful_results, unshared


class Joined:
    """A compiled forward and backward that autograd sees as one node. `script()` gives the uncompiled forward."""

    def __init__(
        self, lowered: Lowered, load: Callable[[LoweredGraph], PieceFunction], script: Callable[[], PieceFunction]
    ) -> None:
        assert lowered.training is not None
        backward, self.check_layouts = checks_apart(lowered.graphs[1])
        self.forward, self.backward, self.script = load(lowered.graphs[0]), load(backward), script
        self.convention, self.flow, self.recipe = lowered.training
        self.doubtful = doubtful_results(backward.plan)
        self.constant_outputs = sorted(set(range(self.convention.outputs)).difference(self.convention.differentiable))
        self._owners: list[tuple[int, int]] | None = None  # of saved tensors, among the inputs and outputs
        self._layouts: SavedLayouts | None = None  # of the tensors that the latest call saved

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        inputs = args.copy()
        args.clear()
        if self.convention.unreached:
            self._cut_off_unreached(inputs)
        return _apply(*inputs, self)[:-1]  # type: ignore[no-any-return]

    def _cut_off_unreached(self, inputs: list[Any]) -> None:
        """Detach inputs that get no gradient (used only as `x.detach()`), or backward would free their history."""
        cut = [at for at in self.convention.unreached if inputs[at].grad_fn and ZEROS not in self.flow.feeds[at]]
        if len(cut) < sum(isinstance(each, Tensor) and each.requires_grad for each in inputs):
            for position in cut:
                inputs[position] = inputs[position].detach()

    def layouts_of(self, saved: Sequence[Tensor], key: Any) -> SavedLayouts:
        layouts = self._layouts
        if layouts is None or layouts.key != key or not (self.check_layouts or layouts.surely_fit(saved)):
            layouts = self._layouts = SavedLayouts(saved, key)
        return layouts

    def count_writes(self, saved: list[Tensor], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Give each saved tensor the version counter of the input or output whose memory it shares, if there is one.

        A view that generated code makes has its own counter, so autograd would miss a write to that memory.
        """
        visible = [*inputs, *outputs]
        for index, place in self._find_owners(saved, inputs, visible) if self._owners is None else self._owners:
            alias = visible[place].detach()
            alias.data = saved[index]
            saved[index] = alias

    def _find_owners(self, saved: list[Tensor], inputs: Sequence[Any], visible: list[Any]) -> list[tuple[int, int]]:
        """Pair saved tensors with the inputs or outputs that they alias. Cached, unless inputs alias each other."""
        storages = [storage_id(each) if isinstance(each, Tensor) else None for each in visible]
        given = set(map(id, inputs))
        made = {index: storage_id(each) for index, each in enumerate(saved) if id(each) not in given}
        owners = [(index, storages.index(storage)) for index, storage in made.items() if storage in storages]
        if all(storages[: len(inputs)].count(storage) <= 1 for storage in made.values()):
            self._owners = owners
        return owners


class CompiledPiece(torch.autograd.Function):
    """A piece's autograd function, from its inputs and its `Joined` to its outputs and an empty tensor, the anchor.

    The anchor is saved, so that backward has a tensor whose history is this step, without keeping any output alive.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        *inputs, piece = arguments
        convention = piece.convention
        ctx.rerun = Rerun(piece.recipe, inputs, convention.tensor_inputs)
        results = piece.forward(inputs.copy())
        first_unchecked = convention.outputs + convention.checked
        first_number = first_unchecked + convention.unchecked
        # Detached, an output is neither an input, nor another output, nor a view that autograd would forbid writing to.
        outputs = [each.detach() if isinstance(each, Tensor) else each for each in results[: convention.outputs]]
        saved = list(results[convention.outputs : first_unchecked])
        piece.count_writes(saved, inputs, outputs)
        ctx.rerun.loosen(saved)
        anchor = generated.empty_strided_cpu((0,), (1,), torch.float32)
        ctx.save_for_backward(*saved, anchor)
        ctx.piece, ctx.unchecked, ctx.numbers = piece, results[first_unchecked:first_number], results[first_number:]
        ctx.outputs_as = [form_of(outputs[position]) for position in convention.differentiable]
        ctx.saved_as = piece.layouts_of([*saved, *ctx.unchecked], (ctx.numbers, ctx.outputs_as))
        ctx.set_materialize_grads(False)
        if piece.constant_outputs:
            constants = (outputs[position] for position in piece.constant_outputs)
            ctx.mark_non_differentiable(*(each for each in constants if isinstance(each, Tensor)))
        return *outputs, anchor

    @staticmethod
    def backward(ctx: Any, *of_outputs: Any) -> tuple[Any, ...]:
        piece, convention = ctx.piece, ctx.piece.convention
        if not convention.is_deterministic and torch.are_deterministic_algorithms_enabled():
            raise BackwardError(
                "Deterministic algorithms were turned on between a compiled forward and its backward, which was "
                "compiled without them. Call torch.use_deterministic_algorithms(True) before the forward."
            )
        *saved, anchor = ctx.saved_tensors
        rerun, ctx.rerun = ctx.rerun, ctx.rerun if generated.is_graph_retained() else None
        if torch.is_grad_enabled():
            try:
                return *rerun.gradients(piece.script, saved, of_outputs), None
            except CannotRerun as error:
                refusal = (
                    f"A double backward must run a compiled piece again op by op, and cannot, because {error}. "
                    "Set backend='eager' for this target."
                )
        given = [of_outputs[position] for position in convention.differentiable]
        args = [*ctx.numbers, *ctx.saved_as.restored([*saved, *ctx.unchecked])]
        args += map(_as_expected, given, convention.layouts, ctx.outputs_as)
        if piece.check_layouts and not ctx.saved_as.are_checked:
            piece.check_layouts(args)
            ctx.saved_as.are_checked = True
        del saved, rerun
        generated.release_saved(ctx)  # so that each is freed after its last use, unless the graph is retained
        if torch.is_grad_enabled():
            of_inputs = FirstOrderOnly.apply(functools.partial(piece.backward, args), refusal, anchor, *given)
        else:
            of_inputs = piece.backward(args)
        of_inputs = without_unreached(piece.flow, of_inputs, of_outputs)
        if piece.doubtful:
            of_inputs = unshared(of_inputs, given, piece.doubtful, functools.partial(_comes_from_a_piece, ctx))
        return *of_inputs, None


_apply = generated.native_apply(CompiledPiece)


def _comes_from_a_piece(ctx: Any, position: int) -> bool:
    """Whether the input at this position is an output of a compiled piece."""
    number = sum(index < position for index in ctx.piece.convention.tensor_inputs)
    return type(ctx.next_functions[number][0]) is type(ctx)


def _as_expected(gradient: Tensor | None, layout: GradientLayout, output_as: tuple[Any, ...]) -> Tensor:
    """The gradient as plain memory in the layout that backward was compiled for, or zeros if there is none."""
    if gradient is not None and _is_plain(gradient) and _has_layout(gradient, layout):
        return gradient
    sizes, _, dtype, device = output_as
    if isinstance(layout, str):
        copy = torch.empty(sizes, dtype=dtype, device=device, memory_format=getattr(torch, layout))
    else:
        copy = torch.empty_strided(sizes, layout, dtype=dtype, device=device)
    return copy.zero_() if gradient is None else copy.copy_(gradient.detach().to_dense())


def _is_plain(gradient: Tensor) -> bool:
    """Whether a gradient is plain dense memory: not sparse, lazily negated or conjugated, or zeros with no memory."""
    if generated.is_batched(gradient):
        raise BackwardError(
            "Code that Inductor compiled cannot take a batch of gradients, as vmap, is_grads_batched and "
            "vectorize=True give it. Run one backward for each, with retain_graph=True, or set backend='eager'."
        )
    is_dense = type(gradient) is Tensor and gradient.layout is torch.strided
    return is_dense and not (gradient.is_neg() or gradient.is_conj()) and gradient.data_ptr() != 0


def _has_layout(tensor: Tensor, layout: GradientLayout) -> bool:
    if isinstance(layout, str):
        return tensor.is_contiguous(memory_format=getattr(torch, layout))
    return list(tensor.stride()) == layout
