"""The call site of linear layers under `frozen_weights`, which allows a kernel to keep a copy of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.packed_weights import Form, Pair
from magi_compiler.kernels.sites.base import Function
from magi_compiler.kernels.sites.linear import RowsSite, offered_for_all


class FrozenLinearSite(RowsSite):
    """Linear layers that share an input, given as lists of weights and biases, with their outputs concatenated.

    A library's kernel gets one merged or packed copy. Ours read each weight's own memory.
    """

    schema = "(Tensor x, Tensor[] weights, Tensor[] biases, str epilogue) -> Tensor"

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        x, weights, *_ = arguments
        return x.new_empty(x.shape[0], sum(weight.shape[0] for weight in weights))  # type: ignore[no-any-return]

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        weights, biases = others
        gemms = [Gemm.of_linear(w, biases[i] if biases else None, self.options) for i, w in enumerate(weights)]
        whole = Gemm(
            gemms[0].dtype, sum(gemm.n for gemm in gemms), gemms[0].k, "rows", self.options, device=gemms[0].device
        )
        in_place = {name: kernel for name, kernel in offered_for_all(gemms, self.libraries) if kernel.source}
        layout = str([(tuple(each.shape), each.stride(), each.dtype) for each in weights])
        forms, functions = {}, {}
        for name, kernel in registry.offered(whole, self.libraries).items():
            if name in in_place:
                functions[name] = kernel.bind_side_by_side(gemms, bool(biases))
            elif kernel.pack is None and gemms == [whole]:
                functions[name] = _on_copy(_as_is, kernel.bind(whole))
            else:
                forms[name] = Form(f"merged {layout}") if kernel.pack is None else Form(f"{name} {layout}", kernel.pack)
                functions[name] = _on_copy(forms[name].of, kernel.bind(whole))
        self.forms = forms
        return f"frozen linear {[tuple(each.shape) for each in weights]}", whole.n, functions

    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        return self.forms[name].of(*others)[:1] if name in self.forms else others[0]  # type: ignore[return-value]

    def settle(self, winner: str, *others: Any) -> None:
        if not any(self.chosen):
            kept = self.forms.get(winner)
            for form in self.forms.values():
                if kept is None or form.name != kept.name:
                    form.forget(*others)


def _as_is(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Pair:
    return weights[0], biases[0] if biases else None


def _on_copy(copy_of: Callable[..., Pair], function: Function) -> Function:
    return lambda x, weights, biases: function(x, *copy_of(weights, biases))
