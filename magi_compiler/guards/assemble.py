"""Assembling the final list of guard steps, from a trace's guard tree and the assumptions that compiling added."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from magi_compiler import tensors
from magi_compiler._torch import state
from magi_compiler._torch.dynamo import guards as dynamo_guards
from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler.fingerprint.behaviour import gaps
from magi_compiler.guards import steps
from magi_compiler.guards.conditions import Condition, shape_conditions, shape_steps
from magi_compiler.guards.flatten import FlatTree
from magi_compiler.guards.rules import Translation
from magi_compiler.guards.steps import Guards, GuardStep
from magi_compiler.guards.tree import GuardNode


def assemble(
    translation: Translation, torch_state: dict[str, Any], written: Sequence[int], dependencies: Mapping[str, str]
) -> tuple[Guards, list[str]]:
    """Return the complete guards of a trace, and the reasons why they cannot be cached, if any.

    `written` has the positions of the graph's inputs that it mutates.
    """
    capture, tree, untranslated = translation.capture, translation.tree, list(translation.untranslated)
    conditions: list[Condition] = []
    inputs: dict[int, GuardNode] = {}
    with _noting_failure("a guard on sizes", untranslated):
        conditions = shape_conditions(capture, translation.sources)
    with _noting_failure("a guard on shared memory", untranslated):
        inputs = _inputs_with_memory(translation) if written else {}
    weights = [translation.sources.node(source) for source in capture.weights]
    for node in (*inputs.values(), *weights):
        node.keep()

    flat = FlatTree(tree)
    early = [each for each in conditions if all(node in flat.early for node, _ in each.terms.values())]
    late = [each for each in conditions if each not in early]
    gpus = {node.value.device.index for node in translation.tensors.values() if node.value.is_cuda}
    found: list[GuardStep] = [
        steps.TorchState(torch_state),
        *flat.arguments,
        steps.TensorsEnd(),
        *shape_steps(early, flat.registers),
        *flat.rest,
        steps.TensorsEnd(),
        *shape_steps(late, flat.registers),
        *translation.relations.to_steps(flat.registers),
        *(call.to_step(flat.registers) for call in translation.constant_calls.values()),
        *([_overlaps(inputs, written, flat.registers)] if inputs else []),
        *(steps.Dependency(name, fingerprint) for name, fingerprint in dependencies.items()),
        *(steps.Gpu(index, state.describe_gpu(index)) for index in sorted(gpus)),
    ]
    live, obstacles = list(tree.live), [*tree.obstacles, *gaps(dependencies.items())]
    if untranslated:
        obstacles.append(f"only Dynamo can check {untranslated[0]}")
        found.append(steps.DynamoCheck(len(live)))
        live.append(dynamo_guards.DynamoChecker(capture))
    guards = Guards([root.label for root in tree.roots], found, [flat.registers[node] for node in weights], live)
    return guards, obstacles


@contextmanager
def _noting_failure(what: str, untranslated: list[str]) -> Iterator[None]:
    try:
        yield
    except Untranslatable as error:
        untranslated.append(f"{what} ({error})")


def _inputs_with_memory(translation: Translation) -> dict[int, GuardNode]:
    """The guard nodes of the graph's inputs that have a storage, by their position among the inputs."""
    nodes = {
        index: translation.sources.node(source)
        for index, (source, value) in enumerate(translation.capture.inputs())
        if tensors.has_memory(value)
    }
    # A Python number that the graph takes as a tensor has no memory to share.
    return {index: node for index, node in nodes.items() if tensors.has_memory(node.value)}


def _overlaps(inputs: dict[int, GuardNode], written: Sequence[int], registers: Mapping[GuardNode, int]) -> GuardStep:
    positions = [position for position, index in enumerate(inputs) if index in written]
    pairs = sorted(tensors.overlaps([node.value for node in inputs.values()], positions))
    return steps.Overlaps([registers[node] for node in inputs.values()], positions, pairs)
