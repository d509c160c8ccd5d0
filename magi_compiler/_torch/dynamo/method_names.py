"""The names that this release of torch has for some methods of Dynamo's variables."""

from torch._dynamo.variables.base import VariableTracker

from magi_compiler._torch.patches import renamed

GET_ATTRIBUTE = renamed(VariableTracker, "tp_getattro_impl", "var_getattr")
COMPARE = renamed(VariableTracker, "tp_richcompare_impl", "richcompare_impl")  # from torch 2.13 on
REPR = renamed(VariableTracker, "tp_repr_impl", "repr_impl")  # likewise
HASHING = [renamed(VariableTracker, "tp_hash_impl", "hash_impl", "get_python_hash")]
if HASHING != ["get_python_hash"]:
    HASHING.append("is_hashable")
