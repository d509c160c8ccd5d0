"""Printing a plan (Inductor's wrapper as data) as Python, to run on a GPU and wherever the C++ runner cannot."""

from collections import defaultdict

from magi_compiler._torch import cuda_launch, generated
from magi_compiler.backends.inductor.lowered import LoweredGraph
from magi_compiler.runtime import plan, plan_memory
from magi_compiler.runtime.integers import Expressions, tuple_of
from magi_compiler.runtime.plan import Step

# Globals that the loader provides on a GPU.
DEVICE_INDEX, REALIGNED, CACHED_VIEW = "device_index", "realigned", "cached_view"
GPU_NAMES = (DEVICE_INDEX, cuda_launch.ALLOCATES)  # those that a Python step may use
ALLOCATORS = {"cpu": generated.ALLOCATES, "cuda": cuda_launch.ALLOCATES}


def source(graph: LoweredGraph) -> str:
    """The source of a function `run(args)` that follows the graph's plan. On a GPU, its device must be current."""
    first, contexts, lines = [], [], _PlanPrinter(graph).lines()
    if graph.gpu is not None and graph.gpu.inputs:
        addresses = " | ".join(f"args[{position}].data_ptr()" for position in graph.gpu.inputs)
        first += [f"if ({addresses}) % {cuda_launch.ALIGNMENT}:", f"    return {REALIGNED}(args)"]
    if graph.written:
        first.append(f"increment_version([{', '.join(f'args[{position}]' for position in graph.written)}])")
    if graph.disables_autocast:
        contexts.append("autocast_disabled()")
    if graph.disables_grad:
        contexts.append("torch.no_grad()")
    if contexts:
        lines = [f"with {', '.join(contexts)}:", *(f"    {line}" for line in lines)]
    return "def run(args):\n" + "".join(f"    {line}\n" for line in (*first, *lines))


class _PlanPrinter:
    """Names storage 3's object `v3`, value 5 `view5` if it is a view, and register 7 `n7`."""

    def __init__(self, graph: LoweredGraph) -> None:
        self._plan, self._gpu = graph.plan, graph.gpu
        self._sizes: list[str] = []  # the statements that compute the registers
        self._integers = Expressions(graph.plan.integers, self._sizes)
        self._body: list[str] = []
        self._constants = dict(enumerate(graph.plan.constants, graph.plan.inputs))
        self._variables: dict[int, list[str]] = defaultdict(list)  # those that refer to each storage
        self._inputs = list(map(self._define, range(graph.plan.inputs)))

    def lines(self) -> list[str]:
        lives, dying = plan_memory.lives_of(self._plan.steps, self._plan.values), defaultdict(list)
        for storage in range(len(self._plan.storages)):
            dying[lives.get(storage, (0, 0))[1]].append(storage)
        for number, step in enumerate(self._plan.steps):
            self._body += self._statements(step).split("\n")
            freed = [name for storage in dying[number] for name in self._variables.pop(storage, ())]
            if freed and step.kind != plan.RETURN:
                self._body.append(f"del {', '.join(freed)}")
        return [f"{tuple_of(self._inputs)} = args", "args.clear()", *self._sizes, *self._body]

    def _statements(self, step: Step) -> str:
        operands = [self._operand(index, step) for index in step.operands]
        results = [self._define(self._plan.values[index].storage) for index in step.results]
        if step.kind == plan.RETURN:
            return f"return {tuple_of(operands)}"
        if step.kind == plan.PYTHON:
            return step.code.format(operands, results)
        if step.kind == plan.SITE:
            call = f"{step.callee}({step.code.format(operands)})"
            return f"{', '.join(results)} = {call}" if results else call
        if self._gpu is not None and step.callee in self._gpu.kernels:
            return f"{step.callee}.run({', '.join([*operands, f'stream={cuda_launch.GETS_STREAM}({DEVICE_INDEX})'])})"
        return f"{step.callee}({', '.join(operands)})"

    def _define(self, storage: int) -> str:
        self._variables[storage].append(f"v{storage}")
        return f"v{storage}"

    def _operand(self, index: int, step: Step) -> str:
        value = self._plan.values[index]
        if value.kind < plan.WHOLE:
            return "None" if value.kind == plan.NOTHING else self._integers.of(value.number)
        base = self._object(value.storage)
        if value.kind == plan.WHOLE:
            return base
        arguments = f"{base}, {self._integers.layout(value)}, {self._integers.of(value.number)}"
        if self._gpu is not None and step.kind != plan.KERNEL and not step.keeps and self._is_fixed_view(index):
            return f"{CACHED_VIEW}({index}, {arguments})"
        if (name := f"view{index}") not in self._variables[value.storage]:
            self._variables[value.storage].append(name)
            self._body.append(f"{name} = {generated.REINTERPRETS}({arguments})")
        return name

    def _object(self, number: int) -> str:
        """The name of a storage's own object. A buffer is allocated at its first use."""
        if number in self._constants:
            return self._constants[number]
        if not self._variables[number]:
            storage = self._plan.storages[number]
            arguments = f"{self._integers.layout(self._plan.values[storage.layout])}, torch.{storage.dtype}"
            self._body.append(f"{self._define(number)} = {ALLOCATORS[storage.device]}({arguments})")
        return f"v{number}"

    def _is_fixed_view(self, index: int) -> bool:
        """Whether a view depends only on the address of an input, as a transposed weight does."""
        view = self._plan.values[index]
        registers = (self._plan.integers[each] for each in (view.number, *view.sizes, *view.strides))
        return view.storage < self._plan.inputs and all(each.op == plan.CONSTANT for each in registers)
