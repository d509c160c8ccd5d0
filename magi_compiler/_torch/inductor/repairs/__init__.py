"""Patches of AOTAutograd and Inductor, called *repairs*, that are in force while one subgraph is compiled.

`_torch/patches.py` says how to declare one.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from magi_compiler._torch.fake_repairs import fakes_repaired
from magi_compiler._torch.inductor.repairs import costly
from magi_compiler._torch.inductor.repairs.random_ops import COMPILED_RANDOM_OPS as COMPILED_RANDOM_OPS
from magi_compiler._torch.patches import modules_in, rows_of

aten = torch.ops.aten

# Every repair in these modules applies to every piece.
_MODULES = modules_in(
    __name__,
    "random_ops buffer_reuse dynamic_sizes arithmetic loops patterns pooling resizing rounding special_values "
    "value_checks alignment slow_ops gradients",
)
# Ops whose kernels return contiguous results, while their meta functions promise the input's layout. Where the two
# differ, generated code would fail its check of the result, so the op runs between pieces.
ALWAYS_CONTIGUOUS = (aten._transformer_encoder_layer_fwd.default,)


@contextmanager
def repaired(opaque_ops: Collection[Any], writes: bool, rounds: bool) -> Iterator[None]:
    """Apply the repairs during the block. Those that cost speed are applied only for a piece that needs them.

    `opaque_ops` are its ops that may have hidden effects. `writes` is whether any memory that it reads changes, and
    `rounds` whether it casts to a narrower type and straight back.
    """
    with fakes_repaired(), rows_of(_MODULES), costly.ops_treated_as_random(opaque_ops):
        with costly.copies_kept(writes), costly.casts_kept(rounds), costly.casts_kept_in_aten(rounds):
            yield
