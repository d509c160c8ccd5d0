"""Capturing one call with Dynamo: its graph, its guards, and the rewritten bytecode that calls the graph.

A trace starts at the *entry*, a generated function that takes the *roots* (the user's function and its arguments) and
makes the call. The entry's last parameter is a tuple of weights, which our guards collect as they check each call.
"""

import builtins
import functools
import inspect
import itertools
import re
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch._dynamo import config, convert_frame, exc, source, symbolic_convert, utils
from torch._dynamo.variables import TensorVariable, builder
from torch._dynamo.variables.builder import GraphArg
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from magi_compiler._torch import attributes, autocast, generated, versions
from magi_compiler._torch.dynamo import isolation, rng_isolation
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dynamic_dims import SeenSizes
from magi_compiler._torch.dynamo.repairs import repaired
from magi_compiler._torch.memory import has_memory
from magi_compiler._torch.names import word_in
from magi_compiler._torch.patches import HOOK, SPEED, Patches, Wrap, repair
from magi_compiler._torch.undo import environment

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "allow_unspec_int_on_nn_module": True,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "specialize_float": False,
    "specialize_int": False,
    "record_runtime_overhead": False,
    "automatic_dynamic_local_pgo": False,
    "suppress_errors": False,
}
_LIMITS_OF_TRACING = (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, GuardOnDataDependentSymNode)
_UNCOUNT_WRITE = word_in("torch._dynamo.variables.builtin", "_lower_version_count_by_1", until=(2, 13))
_ADVICE = ("Hint:", "Developer debug", "For more", "The branch condition involves")
_serial = itertools.count()
_P = ParamSpec("_P")
_R = TypeVar("_R")


@contextmanager
def compiling() -> Iterator[None]:
    """Exclude other compiles, keep the user's saved-tensor hooks from fake tensors, and restore the environment."""
    with (
        isolation.compile_lock(),
        isolation.deeper_stack(),
        environment(dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"])),
        utils._disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


@contextmanager
def compile_session() -> Iterator[None]:
    """Set Dynamo up for a trace and its compiles, and restore autocast and the random generators afterwards."""
    with compiling(), autocast.restored(), rng_isolation.isolated():
        with config.patch(_SETTINGS), utils.get_metrics_context(), utils.dynamo_timed("magi_compile"):
            with compile_context(CompileContext(convert_frame.get_compile_id({}))):
                yield


def sees_inference_mode() -> bool:
    """Whether a trace runs in the caller's inference mode, and may ask about it. By default it does not."""
    return not config.fake_tensor_disable_inference_mode


def preserving_state(stage: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorator that restores grad mode and other global state after a stage runs the user's code on fake tensors."""

    @functools.wraps(stage)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return _preserving_state(lambda: stage(*args, **kwargs))  # type: ignore[no-any-return]

    return run


def _preserving_state(work: Callable[[], Any]) -> Any:
    if versions.release() > (2, 11):
        return convert_frame.preserve_global_state(work)()
    # Torch 2.11 also sets the function modes aside here, in one slot that the trace would then overwrite.
    modes = torch.overrides._get_current_function_mode_stack()

    def under_the_modes() -> Any:
        utils.set_torch_function_mode_stack(modes)
        try:
            return work()
        finally:
            utils.set_torch_function_mode_stack([])

    try:
        return convert_frame.preserve_global_state(under_the_modes)()
    finally:
        utils.set_torch_function_mode_stack(modes)


@dataclass
class Capture:
    """Dynamo's output for one traced call: its graph, guards and bytecode. The function `capture` makes one."""

    output: Any
    entry: types.FunctionType
    history: bytes
    weights: list[Any]  # the sources of what the bytecode expects in its last argument

    @property
    def module(self) -> torch.fx.GraphModule | None:
        """The captured graph, or None if the call does no tensor work."""
        return self.output.backend_input and self.output.backend_input.graph_module  # type: ignore[no-any-return]

    @property
    def graph_name(self) -> str | None:
        return self.output.backend_input and self.output.backend_input.backend_id  # type: ignore[no-any-return]

    @property
    def state(self) -> Any:
        return self.output.graph_capture_output.output_graph

    @property
    def bytecode(self) -> types.CodeType:
        return self.output.graph_capture_output.bytecode  # type: ignore[no-any-return]

    @property
    def traced_code(self) -> list[types.CodeType]:
        return [code for code in self.output.graph_capture_output.traced_code if code is not self.entry.__code__]

    def inputs(self) -> list[tuple[Any, Any]]:
        """The source and the real value of each input that the bytecode gives the graph."""
        if self.module is None:
            return []
        pairs = zip(self.module.graph.nodes, self.output.backend_input.example_inputs, strict=False)
        return [(node._dynamo_source, value) for node, value in pairs]

    def gather(self, inputs: Iterable[torch.fx.Node]) -> None:
        """Have the guards collect these inputs of the graph too, at the end of the tuple of weights."""
        self.weights += [node._dynamo_source for node in inputs]  # type: ignore[attr-defined]

    def release(self) -> None:
        """Drop the fakes' weak references to the weights. Torch's caches keep the shape environment that holds them."""
        shape_env = self.state.shape_env
        for mode in {getattr(each.fake, "fake_mode", None) for each in shape_env.tracked_fakes or ()} - {None}:
            describer = mode.fake_tensor_converter.meta_converter.describer  # type: ignore[union-attr]
            describer.lookup_tensor.clear()
            describer.lookup_storage.clear()
        shape_env.tracked_fakes = []

    def exclude_sizes(self, tensor: torch.Tensor, dim: int, sizes: Iterable[int]) -> None:
        """Guard that a dynamic dim of an input has none of these sizes. A static dim needs no such guard."""
        for node, (_, value) in zip(self.module.graph.nodes if self.module else (), self.inputs(), strict=False):
            if value is tensor:
                for size in sizes:
                    bool(node.meta["example_value"].shape[dim] == size)

    def pinned_at(self, tensor: torch.Tensor, dim: int) -> str | None:
        """The line that specialised this dim to one size, or None if none did."""
        names = {each.name for each, value in self.inputs() if value is tensor}
        for where, stack in self.state.shape_env.specialization_stacks.items():
            if isinstance(where, source.TensorPropertySource) and where.prop is source.TensorProperty.SIZE:
                if where.base.name in names and where.idx == dim:
                    return user_line(stack) or "a kernel's requirements"
        return None

    def float_pinned_at(self) -> list[traceback.FrameSummary]:
        """The traced frames that specialised a dynamic float to its value, or an empty list if none did."""
        shape_env = self.state.shape_env
        floats = (each for each in shape_env.replacements if not each.is_integer)
        sources = (where for symbol in floats for where in shape_env.var_to_sources.get(symbol, ()))
        return _below_entry(next(filter(None, map(shape_env.specialization_stacks.get, sources)), ()))


def capture(
    entry: types.FunctionType,
    roots: Sequence[Any],
    seen: SeenSizes,
    make_scope: Callable[[dict[str, Any]], Any],
    can_gather: Callable[[Any], bool],
    key_attributes: Collection[str] = (),
    hooks: AbstractContextManager[None] | None = None,
) -> Capture:
    """Trace `entry(*roots, weights)`. What differs from the sizes `seen` in earlier traces becomes dynamic.

    Strings in the `key_attributes` are open keys, as `repairs/open_keys.py` explains. `hooks` is entered last, so that
    what it intercepts reaches it before any repair.
    """
    # Dynamo keeps sizes seen before under the code's name, and writes into the code's globals.
    code = entry.__code__.replace(co_name=f"magi_entry_{next(_serial)}")
    entry = types.FunctionType(code, {"__builtins__": builtins})
    weights: dict[Any, int] = {}
    with seen.installed_for(code), repaired(make_scope, key_attributes), _gathered_weights(code, can_gather, weights):
        # Torch 2.11 enters this itself, and entering it twice would empty the caller's stack of modes.
        modes = torch_function_mode_stack_state_mgr if versions.release() > (2, 11) else nullcontext()
        with modes, _without_advice(), _without_log_of_effects(), _without_qualified_names():
            with hooks or nullcontext():
                output = convert_frame.fullgraph_capture(entry, (*roots, None), {})
    for node in output.backend_input.graph_module.graph.nodes if output.backend_input else ():
        if getattr(node.target, "__name__", None) == _UNCOUNT_WRITE:  # a local function, which could not be stored
            node.target = generated.uncount_write
    return Capture(output, entry, seen.history(), list(weights))


@repair(SPEED, "test_a_new_leaf_is_a_break_at_its_own_line")
def breaking_at_new_leaves() -> Patches:
    """Break the graph where `requires_grad_()` makes a new autograd leaf, as adapters under checkpointing do.

    No graph may return what comes of such a tensor, but Dynamo finds that only at the end, and then gives no line.
    """

    def call_method(original: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "requires_grad_" and _starts_a_history(tensor, tx, [*args, *kwargs.values()]):
            break_graph("A tensor starts to require gradients", "Python marks it, so that autograd sees it.")
        return original(tensor, tx, name, args, kwargs)

    yield Wrap(TensorVariable, "call_method", call_method)


def _starts_a_history(tensor: Any, frame: Any, flags: list[Any]) -> bool:
    """Whether `requires_grad_` makes a new leaf. One used only inside the trace, as by `torch.func.grad`, is exempt."""
    is_torchs = versions.is_versioned_file(frame.f_code.co_filename) or frame.output.current_tracer.parent is not None
    if is_torchs or getattr(config, "trace_autograd_ops", False) or not torch.is_grad_enabled():
        return False
    return not tensor.requires_grad and all(each.is_python_constant() and each.as_python_constant() for each in flags)


@repair(HOOK, "test_dynamo_warns_of_a_cached_function_only_in_the_users_code")
def _without_advice() -> Patches:
    """Silence Dynamo's warnings about graph breaks, whose advice is for its own users. We report each break.

    The warning that it traces through `lru_cache` is silenced for installed packages, which the user cannot change.
    """

    def warn_once(original: Any, message: str, *args: Any, **kwargs: Any) -> None:
        is_librarys = "lru_cache" in message and versions.is_installed_file(message)  # it quotes the caller's file
        if not (is_librarys or message.startswith("Dynamo does not know how to trace")):
            original(message, *args, **kwargs)

    yield Wrap(utils, "warn_once", warn_once)


def _without_log_of_effects() -> AbstractContextManager[None]:
    """Stop Dynamo formatting a stack for each side effect, which takes milliseconds for each layer of a KV cache."""
    is_default = getattr(config, "side_effect_replay_policy", None) == "info"
    return config.patch(side_effect_replay_policy="silent") if is_default else nullcontext()


@repair(SPEED, "test_a_trace_tokenises_no_file")
def _without_qualified_names() -> Patches:
    """Stop Dynamo tokenising each traced file, which it does only to name a function's class in an optional log."""
    yield Wrap(symbolic_convert, "get_funcname", lambda *_: None)


@repair(SPEED, "test_the_bytecode_walks_to_no_weight")
def _gathered_weights(code: types.CodeType, can_gather: Callable[[Any], bool], positions: dict[Any, int]) -> Patches:
    """Make the bytecode read parameters from a tuple that the guards have gathered, and not look each up again.

    The tuple is its last argument, and `positions` is filled with each parameter's index in it.
    """
    weights = source.LocalSource(code.co_varnames[code.co_argcount - 1])

    def reconstruct(original: Any, self: Any, codegen: Any) -> None:
        is_ours = codegen.tx.output.root_tx.f_code is code
        if is_ours and isinstance(self.example, torch.nn.Parameter) and can_gather(self.source):
            codegen(source.GetItemSource(weights, positions.setdefault(self.source, len(positions))))
        else:
            original(self, codegen)

    yield Wrap(GraphArg, "reconstruct", reconstruct)


@repair(HOOK, "test_weights_stay_on_the_host_while_inputs_are_on_another_device")
def weights_seen_on(device: torch.device, met: list[torch.Tensor]) -> Patches:
    """Trace as if parameters and buffers were on `device`. The ones that the trace meets are added to `met`."""

    def wrap(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        is_buffer = isinstance(value, torch.Tensor) and "_buffers[" in getattr(kwargs.get("source"), "name", "")
        if (is_buffer or isinstance(value, torch.nn.Parameter)) and value.device in (torch.device("cpu"), device):
            met.append(value)
            parts = attributes.plain_tensors(value)
            if all(map(has_memory, parts)):
                with torch.inference_mode(value.is_inference()):  # one at a time: it is freed once it has been faked
                    moved = (torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in parts)
                    copied = attributes.with_plain_tensors(value, moved)
                    is_parameter = isinstance(value, torch.nn.Parameter)
                    value = torch.nn.Parameter(copied, value.requires_grad) if is_parameter else copied
        return original(value, *args, **kwargs)

    yield Wrap(builder, "wrap_to_fake_tensor_and_record", wrap)


def may_be_users_error(error: Exception) -> bool:
    """Whether the trace stopped at something that would also stop an eager call."""
    is_raised_by_code = isinstance(error, exc.Unsupported) and "Observed exception" in str(error)
    is_in_a_message = any("reprlib" in frame.filename for frame in traced_stack(error))
    return is_raised_by_code or is_in_a_message or not isinstance(error, _LIMITS_OF_TRACING)


def met_fsdp(error: Exception) -> bool:
    return any(word in str(error) for word in ("FSDPState", "_fsdp_", "distributed/fsdp"))


def user_line(stack: Iterable[traceback.FrameSummary] | None) -> str | None:
    """The innermost line outside torch and this package."""
    homes = tuple(inspect.getfile(module).rpartition("__init__")[0] for module in (torch, __import__("magi_compiler")))
    frames = [frame for frame in stack or () if not frame.filename.startswith((*homes, "<magi_compiler"))]
    if not frames:
        return None
    return f"{frames[-1].filename}:{frames[-1].lineno}" + (f" (`{frames[-1].line}`)" if frames[-1].line else "")


def traced_stack(error: Exception) -> list[traceback.FrameSummary]:
    """The frames that were being traced, from the function that the entry calls to the one that failed."""
    return _below_entry(getattr(error, "real_stack", None) or ())


def _below_entry(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    stack = list(frames)
    entries = [index for index, frame in enumerate(stack) if frame.filename == "<magi_compiler entry>"]
    return stack[entries[-1] + 1 :] if entries else stack


def cause_of(error: Exception) -> str:
    """Dynamo's account of a failed trace, without its advice for its own users."""
    lines = str(error).split("\nfrom user code")[0].strip().splitlines()
    kept = itertools.takewhile(lambda line: not line.startswith(_ADVICE), map(str.strip, lines[:4]))
    title, _, explanation = " ".join(filter(None, kept)).partition(" Explanation: ")
    is_repeated = title.lower() in explanation.lower() or title.split()[:2] == explanation.split()[:2]
    cause = explanation if is_repeated else f"{title.rstrip('.')}. {explanation}" if explanation else title
    cause = re.sub(r"<function (\S+) at 0x\w+>", r"\1", cause).replace(" (reason: None)", "")
    return cause.partition("(Size-like symbols")[0].strip() or type(error).__name__
