"""Turning a subgraph's stored code into a function. Only the fallback to torch's loader imports Inductor.

The code is stored as a *plan*: Inductor's Python wrapper as data, which our C++ runner follows where it can.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from magi_compiler._torch import dispatch_modes
from magi_compiler._torch.generated import ALLOCATES, WRAPPER_NAMES
from magi_compiler.backends.inductor import printer
from magi_compiler.backends.inductor.load import binaries
from magi_compiler.backends.inductor.lowered import Lowered, LoweredGraph, StoredConstant
from magi_compiler.config import CompileConfig
from magi_compiler.fingerprint.literals import from_source
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.sites import site_class
from magi_compiler.runtime import memory, plan_runner
from magi_compiler.runtime.functions import PieceFunction, instantiate, load_script
from magi_compiler.runtime.program import Artifact


def load_piece(artifact: Artifact, config: CompileConfig, tuner: Tuner) -> PieceFunction:
    """Load a piece. What only training or the fallback needs is imported on use, to keep a warm start light."""
    lowered = Lowered.from_json(artifact.code)
    binaries.load_libraries(artifact, lowered.libraries)
    load_graph = functools.partial(_load_graph, artifact, config, tuner)
    function: PieceFunction
    if lowered.loader is not None:
        from magi_compiler.backends.inductor.load import torch_loader

        function = torch_loader.load(artifact, lowered, load_graph)
    elif lowered.training is not None:
        from magi_compiler.backends.inductor.load.join import Joined

        assert artifact.baseline is not None
        script = functools.cache(functools.partial(load_script, artifact.baseline.script, {}, takes_list=True))
        function = Joined(lowered, load_graph, script)
    elif lowered.graphs:
        function = load_graph(lowered.graphs[0])
    else:  # it has only the library for attention inside ops. See `ServedOps`
        from magi_compiler.kernels.sites.attention_in_op import served

        libraries = binaries.kernel_libraries(artifact)
        return lambda args: (served(args[0], libraries, tuner),)
    return _watching_repeats(function, frozenset(lowered.repeated_ops)) if lowered.repeated_ops else function


def why_in_python(graph: LoweredGraph, config: CompileConfig) -> str:
    """The reason why a stored graph runs as generated Python, as a clause. Empty if the C++ runner executes it."""
    if graph.gpu is not None:
        return "the native runner does not launch GPU kernels"
    if not config.pass_config.native_runner:
        return "pass_config.native_runner is off"
    return graph.obstacle or ("" if plan_runner.native_runner() else "the native runner is not built")


def _load_graph(
    artifact: Artifact,
    config: CompileConfig,
    tuner: Tuner,
    graph: LoweredGraph,
    names: Mapping[str, Any] = WRAPPER_NAMES,
) -> PieceFunction:
    """Load one graph's plan. `names` has the globals that its Python steps may use."""
    scope = {
        **names,
        **{name: binaries.kernel(key) for name, key in graph.kernels.items()},
        **{name: _constant(each, artifact) for name, each in graph.constants.items()},
    }
    if config.pass_config.memory_reuse:
        scope[ALLOCATES] = memory.recycler.empty
    if graph.gpu is not None:
        from magi_compiler.backends.inductor.load import gpu

        return gpu.load(graph, scope, artifact.files, tuner)
    libraries = binaries.kernel_libraries(artifact)
    sites: Any = {name: site_class(kind)(options, libraries, tuner) for name, (kind, options) in graph.sites.items()}
    scope.update({name: site.run for name, site in sites.items()})
    printed = functools.cache(lambda: instantiate(printer.source(graph), scope))
    if why_in_python(graph, config):
        return printed()
    addresses = {name: binaries.address(key) for name, key in graph.kernels.items()}
    loaded = plan_runner.load_plan(graph.plan, scope, addresses, sites)
    loaded = loaded._replace(written=graph.written, contexts=graph.contexts)
    native = plan_runner.piece_function(loaded, lambda args: printed()(args))
    # A dispatch mode such as a FLOP counter can reach backward, and a forward that `checkpoint` runs again there. It
    # sees only ATen's ops, which the sites call only from Python.
    if any(site.yields_to_modes for site in sites.values()):
        return lambda args: (printed() if dispatch_modes.has_users_mode() else native)(args)
    return native


def _constant(stored: StoredConstant, artifact: Artifact) -> torch.Tensor:
    dtype, sizes, strides = from_source(stored.layout)
    storage = torch.UntypedStorage.from_buffer(artifact.files[stored.file], dtype=torch.uint8)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, sizes, strides)


def _watching_repeats(forward: PieceFunction, ops: frozenset[str]) -> PieceFunction:
    """Wrap forward to check that the custom ops that backward will run again use no random numbers."""
    from magi_compiler.recompute import repeats

    def watched(args: list[Any]) -> Sequence[Any]:
        with repeats.watching(ops):
            return forward(args)

    return watched
