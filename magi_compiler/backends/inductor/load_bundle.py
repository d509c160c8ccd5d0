"""Loading a piece through torch's own loader: for tensor subclasses and the like. It imports Inductor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from magi_compiler._torch import dynamo, generated, inductor
from magi_compiler.backends.inductor import load_call, load_training, scratch
from magi_compiler.fingerprint.digests import digest
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.sites.matmul import MatmulSite
from magi_compiler.runtime import memory
from magi_compiler.runtime.absent_gradients import Flow, keeping_none
from magi_compiler.runtime.functions import PieceFunction, taking_list
from magi_compiler.runtime.program import Artifact


def source_digest(argument_types: Sequence[str], source: str) -> str:
    return digest(source, *argument_types)


def load_bundle(artifact: Artifact, tuner: Tuner) -> PieceFunction:
    code = artifact.code
    load_call.load_libraries(artifact)

    def stored_kernel(argument_types: Sequence[str], source: str) -> Callable[..., None]:
        return load_call.kernel(code["kernels"][source_digest(argument_types, source)])

    site = MatmulSite(load_call.kernel_libraries(artifact), tuner) if code["tunes_products"] else None
    empty = memory.recycler.empty if code["reuses_memory"] else generated.empty_strided_cpu
    if artifact.live:
        function = artifact.live[0]
    else:
        with dynamo.compiling(), _folder_for(artifact) as folder:
            function = inductor.deserialise(artifact.files["bundle"], folder, stored_kernel, site, empty)
        if code["tunes_attention"]:
            inductor.replace_ops(folder, load_training.attention_ops(artifact, tuner))
    if code["gradient_flow"] is not None:
        function = keeping_none(function, Flow(*code["gradient_flow"]))
    return load_training.watching_repeats(artifact, taking_list(function))


def _folder_for(artifact: Artifact) -> AbstractContextManager[str]:
    """Torch writes the generated code to files in order to import it. Only GPU kernels read theirs again later."""
    has_triton = any(generated.DEFINES_TRITON_KERNEL in text for text in artifact.texts.values())
    keeps_files = torch.cuda.is_initialized() or has_triton
    return nullcontext(scratch.new_folder()) if keeps_files else scratch.temporary_folder()
