"""Loading Inductor's forward and backward, which needs nothing but torch's core."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch import generated
from magi_compiler._torch.autograd_metadata import Convention
from magi_compiler.backends.inductor.load import cpu_call
from magi_compiler.backends.inductor.load.gpu_call import load_gpu_call
from magi_compiler.backends.inductor.load.join import Joined
from magi_compiler.backends.inductor.load.rerun import Recipe
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.sites.matmul import MatmulSite
from magi_compiler.recompute import repeats
from magi_compiler.runtime.absent_gradients import Flow
from magi_compiler.runtime.functions import PieceFunction, instantiate, load_script
from magi_compiler.runtime.program import Artifact


def load_training(artifact: Artifact, tuner: Tuner) -> PieceFunction:
    code = artifact.code
    cpu_call.load_libraries(artifact)
    sites: dict[str, Any] = {}
    if code["tunes_products"]:
        site = MatmulSite(cpu_call.kernel_libraries(artifact), tuner)
        sites[generated.EXTERNS] = generated.with_products(generated.EXTERN_KERNELS, site)
    if code["tunes_attention"]:
        sites["torch"] = generated.torch_with_ops(attention_ops(artifact, tuner))
    forward, backward = (
        load_gpu_call(artifact, call, tuner)
        if call["gpu"]
        else instantiate(call["source"], {**cpu_call.scope_of(artifact, call), **sites})
        for call in (code["forward"], code["backward"])
    )
    assert artifact.baseline is not None
    script = functools.cache(functools.partial(load_script, artifact.baseline.script, {}, takes_list=True))
    convention, flow, recipe = Convention(*code["convention"]), Flow(*code["gradient_flow"]), Recipe(*code["rerun"])
    joined = Joined(forward, backward, convention, flow, recipe, script)
    return watching_repeats(artifact, joined)


def attention_ops(artifact: Artifact, tuner: Tuner) -> dict[str, Callable[..., Any]]:
    """What to call in place of ATen's attention, by the name of the op."""
    from magi_compiler.kernels.sites.training_attention import TrainingAttentionSite

    site = TrainingAttentionSite(cpu_call.kernel_libraries(artifact), tuner)
    return {generated.ATTENTION_FORWARD: site.forward, generated.ATTENTION_BACKWARD: site.backward}


def watching_repeats(artifact: Artifact, function: PieceFunction) -> PieceFunction:
    """Wrap forward to check that the custom ops that backward will run again use no random numbers."""
    ops = frozenset(artifact.code["repeated_ops"])
    return functools.partial(_watched, ops, function) if ops else function


def _watched(ops: frozenset[str], function: PieceFunction, args: list[Any]) -> Sequence[Any]:
    with repeats.watching(ops):
        return function(args)
