"""The repairs to Dynamo that last for one trace. `_torch/patches.py` says how to declare one."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import config

from magi_compiler._torch import state
from magi_compiler._torch.dynamo.repairs import open_keys, own_globals
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Setting, modules_in, repair, rows_of

# Every row of these modules applies to every trace.
_MODULES = modules_in(
    __name__,
    "missing_guards encoder plain_breaks backward_breaks traced_backward notes unbacked_strides membership memoised "
    ".symbolic_index symbolic_numbers formatting equality numpy_results number_subclasses container_writes "
    "dict_positions undone_writes truth tensor_attributes class_writes inexact_numbers op_state set_order tensor_data "
    "torch_callees value_errors logger_calls containers recurrent overridden dict_views copied_marks",
)


@contextmanager
def repaired(make_scope: Callable[[dict[str, Any]], Any], key_attributes: Collection[str]) -> Iterator[None]:
    """Apply all the repairs during the block. Dynamo's lock must be held, so that no other trace runs meanwhile."""
    with _pinned_settings(), own_globals.globals_of_each_function(make_scope), rows_of(_MODULES):
        with open_keys.unguarded_keys(key_attributes):  # last, so that no other rule reads a key before it
            yield


@repair(WRONG_RESULT, "test_side_effects_are_replayed_whatever_dynamo_is_set_to")
def _pinned_settings() -> Patches:
    for name, value in state.PINNED_DYNAMO_SETTINGS.items():
        if hasattr(config, name):  # a setting that this torch lacks cannot have been changed
            yield Setting(config, name, value)
