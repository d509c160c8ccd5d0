"""Running Inductor and AOTAutograd on one subgraph (a *piece*), and loading what they serialise."""

import contextvars
import functools
import importlib
import logging
import os
import pickle
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext, tracing
from torch._inductor import config, cpp_builder, cpu_vec_isa, exc
from torch._inductor.async_compile import AsyncCompile, maybe_warm_pool
from torch._inductor.output_code import CompiledFxGraph
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from magi_compiler import cpu
from magi_compiler._torch import generated, library
from magi_compiler._torch.autograd_metadata import Convention, TensorFlags, calling_convention
from magi_compiler._torch.cuda_launch import GpuWork
from magi_compiler._torch.dynamo import rng_isolation
from magi_compiler._torch.inductor import (
    buffer_layouts,
    kernel_names,
    padding,
    parallel_depth,
    shortcuts,
    sibling_sums,
    summed_products,
    triton_kernels,
)
from magi_compiler._torch.names import name_in, names_in, word_in
from magi_compiler._torch.patches import HOOK, WRONG_RESULT, Patches, Wrap, on_behalf_of_this_thread, repair
from magi_compiler._torch.undo import environment

KernelHook = Callable[[Sequence[str], str], Callable[..., None]]  # (argument types, C++ source) -> kernel
GraphHook = Callable[[str, Mapping[str, Any]], Any]  # (a wrapper's key, its globals) -> a function or None
NoCompiler = exc.InvalidCxxCompiler

_CONFIG = "torch._inductor.config"
MAX_AUTOTUNE, COORDINATE_DESCENT = names_in(_CONFIG, "max_autotune", "coordinate_descent_tuning")
TEMPLATE_SETTINGS = (MAX_AUTOTUNE, name_in(_CONFIG, "max_autotune_gemm"))  # either brings in its GEMM templates
# Each of these would give wrong results: they bake in weights or reuse outputs, while layers share a piece.
UNSAFE_SETTINGS = (name_in(_CONFIG, "freezing"), "triton." + name_in(f"{_CONFIG}:triton", "cudagraphs"))
DEFAULT_SETTINGS = {
    name_in(_CONFIG, "fallback_random"): True,  # draw eager's random numbers
    name_in(_CONFIG, "benchmark_harness"): False,
    name_in(_CONFIG, "static_launch_user_defined_triton_kernels"): True,  # so that a restart needs no Triton
}
_cpu_target = contextvars.ContextVar("magi_compiler_cpu_target", default=cpu.NATIVE)
_EXTENSION_BUILDER = "torch.utils.cpp_extension"
_NO_GPU = re.compile(r"No \w+ runtime is found")
_CACHE_FOLDER = word_in("torch._inductor.runtime.cache_dir_utils", "TORCHINDUCTOR_CACHE_DIR")

# Torch refuses to patch a setting that it does not have, so a renamed one among those below cannot go unnoticed.
_NO_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
_SERIALISABLE = {
    "bundled_autograd_cache": True,
    "force_autograd_cache": True,
    "strict_autograd_cache": True,
    "bypass_autograd_cache_key": True,
    "enable_autograd_cache": True,
}


def start_triton_workers() -> None:
    """Start Inductor's compile workers early. That takes seconds, during which it compiles kernels one by one."""
    maybe_warm_pool()


def setting_names() -> list[str]:
    return list(config._config)  # type: ignore[attr-defined]


def mode_settings(mode: str) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode))


@contextmanager
def settings(values: dict[str, Any], trust_cpu_flags: bool, cpu_target: str = cpu.NATIVE) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(config.patch(values))
        stack.callback(_cpu_target.reset, _cpu_target.set(cpu_target))
        if cpu_target != cpu.NATIVE:
            stack.enter_context(_limited_to(_instruction_sets_within(cpu_target)))
        elif trust_cpu_flags and (isa := _instruction_set()) is not None:
            stack.enter_context(_limited_to([isa]))
        yield


@repair(HOOK, "test_only_the_allowed_instruction_sets_are_tried")
def _limited_to(instruction_sets: list[Any]) -> Patches:
    """Give Inductor the list of vector instruction sets to choose from.

    The setting `cpp.vec_isa_ok` does not do the job. With it, Inductor still builds its tests for AVX512-BF16, VNNI and
    AMX, and it remembers the list for the whole process, so the setting would reach the user's own `torch.compile`.
    """
    yield Wrap(cpu_vec_isa, "valid_vec_isa_list", lambda _: instruction_sets)


@functools.cache
def _instruction_set() -> Any:
    """The vector instruction set that torch's own kernels use on this CPU.

    Inductor compiles and loads a test program for every set, which takes seconds. Only the matrix templates of
    max-autotune gain from sets beyond AVX2 and AVX-512.
    """
    base: Any = {"AVX512": cpu_vec_isa.VecAVX512, "AVX2": cpu_vec_isa.VecAVX2}.get(
        torch.backends.cpu.get_cpu_capability()
    )
    if base is None or config.cpp.simdlen is not None or config.cpp.vec_isa_ok is not None:
        return None
    return _untested(base)


def _instruction_sets_within(cpu_target: str) -> list[Any]:
    """The vector instruction sets that `cpu_target` allows, widest first. With none, Inductor writes scalar code."""
    widths = {"avx512f": cpu_vec_isa.VecAVX512, "avx2": cpu_vec_isa.VecAVX2}
    return [_untested(base) for name, base in widths.items() if name in cpu.usable(cpu_target)]


@functools.cache
def _untested(base: type) -> Any:
    """An instruction set that builds no test program when asked whether it works."""
    return type(base.__name__, (base,), {"__bool__": lambda self: True})()


@dataclass(frozen=True)
class CompilerCommand:
    compiler: str
    flags: tuple[str, ...]  # what decides the code; holds no path
    includes: tuple[str, ...]
    linking: tuple[str, ...]


def _import_extension_builder() -> None:
    """Import `cpp_extension`, which Inductor needs for include paths, without its warning that no GPU was found."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not _NO_GPU.match(str(record.msg))

    logger = logging.getLogger(_EXTENSION_BUILDER)
    logger.addFilter(is_relevant)
    try:
        importlib.import_module(_EXTENSION_BUILDER)
    finally:
        logger.removeFilter(is_relevant)


def compiler_command() -> CompilerCommand:
    """The compiler and flags with which Inductor would build a C++ kernel under the present settings."""
    _import_extension_builder()
    options = cpp_builder.CppTorchDeviceOptions(vec_isa=cpu_vec_isa.pick_vec_isa(), device_type="cpu", shared=True)
    flags = [
        *(f"-D{name.strip()}" for name in options.get_definitions() if name.strip()),
        *(word for flag in options.get_cflags() for word in shlex.split(f"-{flag}")),
        *(word for text in options.get_passthrough_args() for word in shlex.split(text)),
    ]
    if cpu.is_x86() and "-march=native" in flags:
        at = flags.index("-march=native")
        flags[at : at + 1] = cpu.flags_for(_cpu_target.get())
    linking = [
        *(word for flag in options.get_ldflags() for word in shlex.split(f"-{flag}")),
        *(f"-L{folder}" for folder in options.get_libraries_dirs()),
        *(f"-l{name}" for name in options.get_libraries()),
    ]
    if cpp_builder._is_clang(options.get_compiler()):
        # Clang's threads are libomp's. Asked for their numbers, libgomp calls each of them 0, so that they overwrite
        # each other's results. This can go when Inductor stops linking both.
        linking = [word for word in linking if word != "-lgomp"]
    includes = tuple(f"-I{folder}" for folder in options.get_include_dirs())
    return CompilerCommand(options.get_compiler(), tuple(flags), includes, tuple(linking))


@contextmanager
def _isolated(folder: str, on_kernel: KernelHook) -> Iterator[None]:
    """Make Inductor keep its files in `folder`, and pass its C++ kernels to `on_kernel` unbuilt."""
    variables = {_CACHE_FOLDER: folder, "TRITON_CACHE_DIR": os.path.join(folder, "triton")}
    with environment(variables), _unbuilt_kernels(on_kernel):
        yield


@repair(HOOK, "test_intermediates_share_an_arena")
def _unbuilt_kernels(on_kernel: KernelHook) -> Patches:
    """Take the C++ kernels from Inductor, since we build them together and store the binaries."""
    yield Wrap(AsyncCompile, generated.DEFINES_CPP_KERNEL, lambda _, __, types, source: on_kernel(types, source))


@dataclass
class Compiled:
    """The result of compiling one subgraph with Inductor: the callable, and the generated code behind it."""

    function: Any = None
    graphs: list[Any] = field(default_factory=list)  # forward, then backward if there is one
    ends: list[TensorFlags] = field(default_factory=list)  # of each of them
    wrappers: "list[Wrapper]" = field(default_factory=list)  # of each of them
    ops: set[Any] = field(default_factory=set)  # the ops outside torch that these graphs call
    metadata: Any = None

    def serialise(self) -> bytes:
        """Pickle the piece. Torch's own function adds the table of Triton kernels, which a load would overwrite."""
        with autograd_config.patch(bundled_autograd_cache=True):
            return pickle.dumps(self.function.serialize())

    def sources(self) -> dict[str, str]:
        """The generated source of each graph, by title. It is empty for a graph with nothing to do."""
        names = ["generated code"] if len(self.graphs) == 1 else ["generated forward", "generated backward"]
        return {name: wrapper.source for name, wrapper in zip(names, self.wrappers, strict=False)}

    def autograd_work(self, inputs: int, outputs: int) -> str:
        """The reason why the graphs need AOTAutograd's runtime wrappers, as a clause. Empty if they can run alone."""
        meta = self.metadata
        if meta is None or not self.graphs:
            return "it has nothing for Inductor to compile"
        if meta.tokens or meta.grad_enabled_mutation is not None:
            return "it has ordered side effects or changes the grad mode"
        if meta.num_mutated_inp_runtime_indices:
            return "it changes an input in a way that its generated code cannot"
        if any(
            each.output_type not in (OutputType.non_alias, OutputType.unsafe_view_alias) for each in meta.output_info
        ):
            return "one of its outputs is a view of an input or of another output"
        if (len(meta.input_info), len(meta.output_info)) != (inputs, outputs):
            return "AOTAutograd merged or split its inputs or outputs"
        if len(self.graphs) == 1:
            return "an output needs a gradient" if any(each.requires_grad for each in meta.output_info) else ""
        return "" if self.convention() else "its backward has a calling convention that only AOTAutograd knows"

    def convention(self) -> Convention | None:
        """The calling convention of forward and backward, or None if a plain autograd function cannot join them."""
        if len(self.graphs) != 2 or getattr(self.graphs[1], "mutated_inputs", None):
            return None
        return calling_convention(self.metadata, *self.ends)

    def written_inputs(self) -> list[int]:
        """The positions of the inputs that forward changes, and whose version counters must show it."""
        if len(self.graphs) == 2:
            return list(self.metadata.mutated_graph_handled_indices_seen_by_autograd)
        return [index for index, each in enumerate(self.metadata.input_info) if each.mutates_data]


@dataclass
class Wrapper:
    """The Python module that Inductor generated to call a graph's kernels, with what its source does not show."""

    source: str = ""
    key: str = ""  # by which `deserialise` knows the graph
    is_backward: bool = False
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    layouts: buffer_layouts.Layouts = field(default_factory=dict)
    gpu: GpuWork | None = None
    cubins: dict[str, bytes] = field(default_factory=dict)
    obstacle: str = ""  # why only Inductor can run it, as a clause


def _wrapper(graph: Any, inputs: Sequence[Any], layouts: buffer_layouts.Layouts, is_backward: bool) -> Wrapper:
    if not isinstance(graph, CompiledFxGraph):
        return Wrapper(obstacle="Inductor generated no code for it")
    wrapper = Wrapper(graph.source_code or "", graph.cache_key, is_backward, dict(graph.constants or {}), layouts)
    if devices := set(graph.device_types) - {"cpu"}:
        on_gpu = [at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and each.is_cuda]
        indices = {*graph.device_idxs, *(inputs[at].device.index for at in on_gpu)}
        if devices != {"cuda"} or len(indices) != 1:
            wrapper.obstacle = "it uses several GPUs, or a device that is not CUDA's"
        elif (kernels := triton_kernels.kernels_of(graph, wrapper.cubins)) is None:
            wrapper.obstacle = "one of its Triton kernels can be launched only by Inductor or by Triton"
        else:
            wrapper.gpu = GpuWork(indices.pop(), on_gpu, sorted(graph.mutated_input_idxs), kernels)
    return wrapper


def compile_module(
    module: torch.fx.GraphModule, examples: Any, folder: str, on_kernel: KernelHook, serialisable: bool
) -> Compiled:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    result = Compiled()

    def inner(graph_module: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        result.metadata = result.metadata or TracingContext.get().fw_metadata
        # Otherwise each call would mark the caller's tensors as dynamic. This can go when a setting stops that.
        if result.metadata is not None:
            result.metadata.dynamic_outputs = False
            result.metadata.dynamic_saved_tensors_idxs.clear()
        for part in graph_module.modules():
            for node in part.graph.nodes:  # type: ignore[union-attr]
                named = (node.target, *node.args[:2])  # a mutating op is an argument of the op that wraps it
                result.ops.update(op for op in named if library.is_users_op(op))
        if options.get("is_backward"):
            padding.add_for_zeros(graph_module.graph)
        padding.remove_from_biases(graph_module.graph)
        result.ends.append(TensorFlags.of(graph_module.graph))
        layouts: buffer_layouts.Layouts = {}
        with buffer_layouts.recording(layouts):
            result.graphs.append(compile_fx_inner(graph_module, inputs, **options))
        result.wrappers.append(_wrapper(result.graphs[-1], inputs, layouts, bool(options.get("is_backward"))))
        return result.graphs[-1]

    autograd_settings = {
        "force_non_lazy_backward_lowering": True,  # or a process that never ran backward would not store it
        "enable_remote_autograd_cache": False,
        "remat_using_tags_for_fwd_loss_bwd_graph": False,  # it refuses a checkpoint with a random op in inference
        **(_SERIALISABLE if serialisable else {"enable_autograd_cache": False}),
    }
    with (
        _isolated(folder, on_kernel),
        parallel_depth.for_all_calls(),
        shortcuts.taken(),
        summed_products.products_accumulated(),
        sibling_sums.sums_fused(),
        kernel_names.shortened(),
        rng_isolation.from_own_generators(),
        triton_kernels.compiling_users_kernels_here(),
        config.patch({**_NO_CACHES, "fx_graph_cache": serialisable}),
        autograd_config.patch(autograd_settings),
        _saved_tensors_kept(),
        _constants_pickled_for_real(),
        _thread_pools_patched(),
        tracing(TracingContext(examples.mode)),
    ):
        result.function = compile_fx(module, examples.values, inner_compile=inner)
    return result


@repair(WRONG_RESULT, "test_a_piece_that_torch_loads_acts_as_any_other")
def _saved_tensors_kept() -> Patches:
    """Keep backward from reusing its saved tensors, which makes it refuse `retain_graph=True`.

    Turning `donated_buffer` off during the compile would not do, as backward reads that setting again.
    """
    yield Wrap(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args: [])


@repair(WRONG_RESULT, "test_a_constant_on_the_device_is_stored_for_torchs_loader", until=(2, 13))
def _constants_pickled_for_real() -> Patches:
    """Pickle outside fake mode. Torch 2.11 crashes on a constant that is on a GPU."""
    yield Wrap(AOTAutogradCache, "save", _disable_current_modes()(lambda save, *args, **kwargs: save(*args, **kwargs)))


@repair(HOOK, "test_a_pool_that_works_for_a_compile_sees_its_patches")
def _thread_pools_patched() -> Patches:
    """Let the tasks that a compile hands to a thread pool see its patches. Inductor builds its templates in one."""

    def submit(original: Any, pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, on_behalf_of_this_thread(task), *args, **kwargs)

    yield Wrap(ThreadPoolExecutor, "submit", submit)


def deserialise(data: bytes, folder: str, on_kernel: KernelHook, on_graph: GraphHook) -> Callable[..., Any]:
    """Load a serialised piece with torch's own loader. `on_graph` may give a function to run in place of a wrapper."""
    from torch._inductor import lowering  # noqa: F401 (it registers the library kernels as it is imported)

    with (
        _isolated(folder, on_kernel),
        tracing(None),
        _wrappers_replaced(on_graph),
        _outside_autocast(),
        config.patch(compile_threads=1),  # its Triton kernels come compiled, and workers take seconds to start
    ):
        return deserialize_bundled_cache_entry(pickle.loads(data))  # type: ignore[no-any-return]


@repair(HOOK, "test_a_piece_that_torch_loads_acts_as_any_other")
def _wrappers_replaced(on_graph: GraphHook) -> Patches:
    """Offer each graph that torch's loader loads to `on_graph`, since the loader takes no callable from its caller."""

    def after_deserialization(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        path = original(graph, *args, **kwargs)
        wrapper = graph.current_callable
        graph.current_callable = on_graph(graph.cache_key, wrapper.__globals__) or wrapper
        return path

    yield Wrap(CompiledFxGraph, "after_deserialization", after_deserialization)


@repair(WRONG_RESULT, "test_float32_inside_autocast[True]")
def _outside_autocast() -> Patches:
    """Make torch's loader always disable autocast around the loaded code, which has its casts built in."""
    yield Wrap(torch._C, "_is_any_autocast_enabled", lambda _: True)


def lacks_compiler(error: BaseException) -> bool:
    """Whether the error is a missing C++ compiler. Inductor wraps that in others, which name it in their text."""
    return NoCompiler.__name__ in f"{type(error).__name__} {error}"


def is_inductors_bug(error: BaseException) -> bool:
    """Whether Inductor tripped while it lowered or scheduled a graph, rather than lacked a tool, memory or disk."""
    bugs = (exc.OperatorIssue, AssertionError, LookupError, NotImplementedError, RecursionError, TypeError, ValueError)
    return isinstance(error, exc.InductorError) and isinstance(error.inner_exception, bugs)


def needs_unknown_size(error: BaseException | None) -> bool:
    """Whether a compile failed for want of a fact about a data-dependent size."""
    while error is not None and not isinstance(error, GuardOnDataDependentSymNode):
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return error is not None
