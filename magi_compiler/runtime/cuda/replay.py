"""Printing the Python function that runs a call from its CUDA graphs (`capture.py`) and the steps between them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors, waits
from magi_compiler._torch import cuda_launch, generated
from magi_compiler.runtime import plan
from magi_compiler.runtime.cuda.capture import PlanCapture, returns_one
from magi_compiler.runtime.cuda.segments import Way
from magi_compiler.runtime.functions import instantiate
from magi_compiler.runtime.integers import Expressions, tuple_of
from magi_compiler.runtime.plan import Step, Value

# It takes a call's inputs, and returns its outputs. Or it does nothing and returns None, if the graphs do not fit them.
Replay = Callable[[Sequence[Any]], Sequence[Any] | None]


def identities(inputs: Sequence[Any], positions: set[int]) -> dict[int, int]:
    """Map each of these input positions to the input's value if it is an integer, or its address if it is a tensor."""
    return {at: inputs[at] if type(inputs[at]) is int else inputs[at].data_ptr() for at in sorted(positions)}


def function(capture: PlanCapture, zeros: Sequence[int], inputs: Sequence[Any], names: dict[str, Any]) -> Replay:
    """Generate the function that replays a capture made on these inputs. `zeros` are registers that must be 0.

    `names` adds globals, and must include two functions. `stream()` returns the current stream. `unfit()` is called
    when a call site needs another kernel than the one that was captured.
    """
    printer = _Printer(capture, inputs)
    return instantiate(printer.source(zeros), {**names, **printer.scope})


class _Printer:
    """Prints the replay function. Storage 3 is `v3` and register 7 is `n7`; static tensors and callees are globals."""

    def __init__(self, capture: PlanCapture, inputs: Sequence[Any]) -> None:
        self._capture, self._segments, self._plan, self._inputs = capture, capture.segments, capture.loaded.plan, inputs
        self.scope: dict[str, Any] = {"view": generated.reinterpret_tensor, "owned": _owned}
        self.scope.update(cuda_launch.wrapper_names(), fill=tensors.copy_elements, settle=waits.settle)
        self.scope.update({f"v{storage}": tensor for storage, tensor in capture.static.items()})
        self._body: list[str] = []
        self._integers = Expressions(self._plan.integers, self._body)
        self._locals: set[int] = set()  # the storages that this call has made

    def source(self, zeros: Sequence[int]) -> str:
        segments, dying = self._segments, defaultdict(list)
        for storage, (_, last) in segments.lives.items():
            dying[last].append(storage)
        self._body.append(f"{tuple_of([f'v{at}' for at in range(self._plan.inputs)])} = inputs")
        assumed = segments.assumed(range(len(segments.ways)))
        self._body.append(f"if {self._differ(assumed)}: return None")
        addresses = " | ".join(f"v{at}.data_ptr()" for at in self._capture.loaded.aligned if at not in assumed)
        conditions = [*map(self._integers.of, zeros), f"({addresses or 0}) % {cuda_launch.ALIGNMENT}"]
        self._body.append(f"if {' or '.join(conditions)}: return None")
        follows_users_code = False
        for is_segment, numbers in segments.runs:
            for group in [numbers] if is_segment else [[number] for number in numbers]:
                lines = self._segment(group, follows_users_code) if is_segment else self._direct(group[0])
                self._body += lines
                follows_users_code |= self._plan.steps[group[0]].keeps
                if freed := [f"v{each}" for number in group for each in dying[number] if each in self._locals]:
                    self._body.append(f"del {', '.join(freed)}")
        self._return(self._plan.steps[-1])
        return "def run(inputs):\n" + "".join(f"    {line}\n" for line in self._body)

    def _differ(self, positions: set[int]) -> str:
        """Print a condition that is true if any of these inputs has changed its value or address since the capture."""
        expected = identities(self._inputs, positions)
        found = [f"v{at}" if type(self._inputs[at]) is int else f"v{at}.data_ptr()" for at in expected]
        return f"{tuple_of(found)} != {tuple(expected.values())}"

    def _segment(self, numbers: list[int], follows_users_code: bool) -> list[str]:
        """Print the lines that update and replay one CUDA graph, with direct calls of its steps as the fallback."""
        self.scope[replay := f"replay{numbers[0]}"] = self._capture.graphs[numbers[0]].replay
        updates, conditions = list[str](), list[str]()
        for number in filter(self._capture.updaters.__contains__, numbers):
            self.scope[f"update{number}"], step = self._capture.updaters[number], self._plan.steps[number]
            if step.kind == plan.SITE:
                operands = ", ".join(self._operand(index, updates) for index in step.operands)
                conditions.append(f"(update{number}({operands}) or unfit())")
            else:
                operands = ", ".join(self._address(self._plan.values[index]) for index in step.operands)
                updates.append(f"update{number}({operands}, stream=None)")
        if follows_users_code:  # which may have moved a weight through a reference of its own, as offloading does
            conditions.append(f"not {self._differ(self._segments.assumed(numbers))}")
        on_host = [number for number in numbers if self._segments.ways[number] is Way.ON_HOST]
        replayed = [f"{replay}(stream())", *(line for number in on_host for line in self._direct(number))]
        if not conditions:
            return [*updates, "settle()", *replayed]
        called = [line for number in numbers for line in self._direct(number)]
        updates += [f"fits = {' and '.join(conditions)}", "settle()"]
        return [*updates, "if fits:", *_indented(replayed), "else:", *_indented(called)]

    def _direct(self, number: int) -> list[str]:
        step, (callee, *_), lines = self._plan.steps[number], self._capture.loaded.callees[number], list[str]()
        operands = [self._operand(index, lines) for index in step.operands]
        self.scope[name := f"step{number}"] = callee.run if step.kind == plan.KERNEL else callee
        if step.kind == plan.KERNEL:
            operands.append("stream=stream()")
        call = f"{name}([{', '.join(operands)}])" if step.kind == plan.GLUE else f"{name}({', '.join(operands)})"
        results = [self._plan.values[index].storage for index in step.results]
        copied = [each for each in results if each in self._segments.static]
        unused = [each for each in results if self._segments.lives[each][1] == number]
        self._locals.update({*results} - {*copied, *unused})
        targets = [f"v{each}" if each in self._locals else f"result{each}" for each in results]
        if targets:
            call = f"{targets[0] if returns_one(step) else tuple_of(targets)} = {call}"
        copies = [f"fill(v{each}, result{each})" for each in copied]
        return [*lines, call, *copies, *(f"del result{each}" for each in (*copied, *unused))]

    def _return(self, step: Step) -> None:
        values = [self._plan.values[index] for index in step.operands]
        returned = {each.storage for each in values if each.kind >= plan.WHOLE}
        copied = {each for each in returned if each in self._segments.static}
        self._body += [f"copy{each} = owned(v{each})" for each in sorted(copied)]
        outputs = [
            self._view(value, f"copy{value.storage}")
            if value.kind >= plan.WHOLE and value.storage in copied
            else self._operand(index, self._body)
            for index, value in zip(step.operands, values, strict=True)
        ]
        self._body.append(f"return {tuple_of(outputs)}")

    def _operand(self, index: int, lines: list[str]) -> str:
        """Print an operand. If its buffer has not been allocated yet, also append the allocation to `lines`."""
        value = self._plan.values[index]
        if value.kind < plan.WHOLE:
            return "None" if value.kind == plan.NOTHING else self._integers.of(value.number)
        storage, static = self._plan.storages[value.storage], self._capture.static.get(value.storage)
        if static is None and storage.layout >= 0 and value.storage not in self._locals:
            self._locals.add(value.storage)
            arguments = f"{self._integers.layout(self._plan.values[storage.layout])}, torch.{storage.dtype}"
            lines.append(f"v{value.storage} = {cuda_launch.ALLOCATES}({arguments})")
        registers = (value.number, *value.sizes, *value.strides)
        if static is not None and all(self._plan.integers[each].op == plan.CONSTANT for each in registers):
            with torch.inference_mode(False):
                self.scope[f"view{index}"] = self._capture.view(value, static)
            return f"view{index}"
        return self._view(value, f"v{value.storage}")

    def _address(self, value: Value) -> str:
        """Print an argument for updating a kernel node: an integer, or a tensor's address."""
        if value.kind < plan.WHOLE:
            return "0" if value.kind == plan.NOTHING else self._integers.of(value.number)
        if (dtype := self._plan.storages[value.storage].dtype) is None:
            return f"v{value.storage}"
        static = self._capture.static.get(value.storage)
        start = f"v{value.storage}.data_ptr()" if static is None else str(static.data_ptr())
        offset = self._integers.of(value.number)
        return start if offset == "0" else f"{start} + {offset} * {getattr(torch, dtype).itemsize}"

    def _view(self, value: Value, base: str) -> str:
        if value.kind == plan.WHOLE:
            return base
        return f"view({base}, {self._integers.layout(value)}, {self._integers.of(value.number)})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _owned(static: Tensor) -> Tensor:
    copy = torch.empty_strided(static.shape, static.stride(), dtype=static.dtype, device=static.device)
    tensors.copy_elements(copy, static)
    return copy
