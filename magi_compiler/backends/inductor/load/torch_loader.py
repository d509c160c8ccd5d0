"""Loading a compiled subgraph through AOTAutograd's own loader, as tensor subclasses need. This imports Inductor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from magi_compiler._torch import generated, history
from magi_compiler._torch.dynamo import capturing
from magi_compiler._torch.inductor import codegen
from magi_compiler.backends.inductor import scratch
from magi_compiler.backends.inductor.load import binaries
from magi_compiler.backends.inductor.lowered import Lowered
from magi_compiler.fingerprint.digests import digest
from magi_compiler.runtime.absent_gradients import ZEROS, Flow, without_unreached
from magi_compiler.runtime.functions import PieceFunction, taking_list
from magi_compiler.runtime.program import Artifact
from magi_compiler.runtime.shared_gradients import unshared

ENTRY_FILE = "autograd cache entry"  # its name among the artifact's files


def source_digest(argument_types: Sequence[str], source: str) -> str:
    return digest(source, *argument_types)


def load(artifact: Artifact, lowered: Lowered, load_graph: Callable[..., PieceFunction]) -> PieceFunction:
    """Load AOTAutograd's cache entry, with our lowered graphs in place of Inductor's wrappers where we have them.

    `load_graph` takes a graph and the globals of Inductor's wrapper for it.
    """
    loader, graphs = lowered.loader, {graph.key: graph for graph in lowered.graphs}
    assert loader is not None

    def stored_kernel(argument_types: Sequence[str], source: str) -> Callable[..., None]:
        return binaries.kernel(loader.kernels[source_digest(argument_types, source)])

    def planned(key: str, names: Mapping[str, Any]) -> PieceFunction | None:
        return load_graph(graphs[key], names) if key in graphs else None

    if artifact.live:
        function = artifact.live[0]
    else:
        with capturing.compiling(), _folder_for(artifact) as folder:
            function = codegen.deserialise(artifact.files[ENTRY_FILE], folder, stored_kernel, planned)
    if loader.results_fed is not None:
        function = functools.partial(_with_eagers_gradients, function, loader.results_fed)
    return taking_list(function)


def _with_eagers_gradients(function: Callable[..., Any], results_fed: list[list[int]], *inputs: Any) -> Sequence[Any]:
    """Call the piece, and hook AOTAutograd's node so that its gradients are None or unaliased where eager's are.

    That autograd node's outputs are not the piece's: it adds mutated inputs, and returns bases in place of views.
    `results_fed` has, for each tensor input, the positions in `[*outputs, *inputs]` of the values that it leads to.
    """
    before = set(history.edges_of(each for each in inputs if isinstance(each, torch.Tensor)))
    outputs = function(*inputs)
    step, behind = None, {}
    for position, value in enumerate((*outputs, *inputs)):
        if (edge := history.aot_edge_behind(value, before)) is not None:
            step, behind[position] = edge
    if step is not None:
        step.register_hook(functools.partial(_corrected, results_fed, behind))
    return outputs  # type: ignore[no-any-return]


def _corrected(results_fed: list[list[int]], behind: dict[int, int], of_inputs: Any, of_results: Any) -> Any:
    feeds = [[behind.get(at, at) for at in fed if at in behind or at == ZEROS] for fed in results_fed]
    of_inputs = without_unreached(Flow(list(behind.values()), feeds), of_inputs, of_results)
    return tuple(unshared(of_inputs, of_results, range(len(of_inputs)), stays_inside=lambda position: False))


def _folder_for(artifact: Artifact) -> AbstractContextManager[str]:
    """A folder for the generated code that torch imports. It is kept for GPU kernels, which read their files later."""
    has_triton = any(generated.DEFINES_TRITON_KERNEL in text for text in artifact.texts.values())
    keeps_files = torch.cuda.is_initialized() or has_triton
    return nullcontext(scratch.new_folder()) if keeps_files else scratch.temporary_folder()
