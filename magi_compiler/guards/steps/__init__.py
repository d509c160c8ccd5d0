"""A program's guards, as data: a list of steps, of which each loads a value or checks one.

Values are held in numbered registers. The roots (the target's function, then its arguments) fill the first ones, and
each load fills the next.

To add a kind of guard:
1. Subclass `GuardStep` in the file for what it looks at, and import it here.
2. Produce the step: in `rules.py` for a guard that Dynamo has, or in `relations.py` for one that Dynamo lacks.
"""

# ruff: noqa: F401
from magi_compiler.guards.steps.base import KINDS, Guards, GuardStep, Load, LoadModule
from magi_compiler.guards.steps.objects import ClassTest, Distinct, GlobalsOf, Identity, LiveIdentity, SameAs, TypeIs
from magi_compiler.guards.steps.process import ConstantResult, Dependency, DynamoCheck, Gpu, SameBehaviour, TorchState
from magi_compiler.guards.steps.shapes import Shapes
from magi_compiler.guards.steps.tensors import Overlaps, TensorMatch, TensorsEnd
from magi_compiler.guards.steps.values import Contains, Contents, Equals, HasAttr, HasMember, Keys, Length, NotNone
