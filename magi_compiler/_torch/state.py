"""Torch's global and thread-local state, and its native checkers for that state and for tensors."""

import copy
import ctypes
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from magi_compiler._torch.names import name_in
from magi_compiler._torch.versions import private, release

_C: Any = torch._C
_guards = private("_C._dynamo.guards")

_F = TypeVar("_F", bound=Callable[..., Any])
Sizes = Sequence[int | None]

# State that changes what tracing records, and that torch's own GlobalStateGuard leaves out.
PROBES: dict[str, Callable[[], Any]] = {
    "inference mode": torch.is_inference_mode_enabled,
    "dispatch modes": private("_C._len_torch_dispatch_stack"),
    "function modes": private("_C._len_torch_function_stack"),
    "function transforms": private("_C._are_functorch_transforms_active"),
    "jit tracing": private("_C._is_tracing"),
    "forward AD level": functools.partial(vars(forward_ad).get, name_in(forward_ad.__name__, "_current_level")),
    "flash attention": private("_C._get_flash_sdp_enabled"),
    "efficient attention": private("_C._get_mem_efficient_sdp_enabled"),
    "math attention": private("_C._get_math_sdp_enabled"),
    "cuDNN attention": private("_C._get_cudnn_sdp_enabled"),
    "oneDNN": private("_C._get_mkldnn_enabled"),
}
if torch.version.cuda or torch.version.hip:  # these choose among a GPU's kernels, and a CUDA graph keeps that choice
    PROBES |= {
        "cuDNN": private("_C._get_cudnn_enabled"),
        "deterministic cuDNN": private("_C._get_cudnn_deterministic"),
        # `cudnn.allow_tf32` sets this too, and cannot itself be read once `fp32_precision` has been set.
        "float32 precision of convolutions": functools.partial(
            private("_C._get_fp32_precision_getter"), "cuda", "conv"
        ),
        "float16 accumulation": private("_C._get_cublas_allow_fp16_accumulation"),
    }

is_profiling: Callable[[], bool] = private("_C._autograd._profiler_enabled") or bool
dispatch_mode_count: Callable[[], int] = PROBES["dispatch modes"]
function_mode_at = private("_C._get_function_stack_at")
ATTENTION = private("_C._nn.scaled_dot_product_attention")  # libraries may put a wrapper in the public name's place


def function_modes() -> list[str]:
    modes = map(function_mode_at, range(_C._len_torch_function_stack()))
    return [f"default device {m.device}" if isinstance(m, DeviceContext) else type(m).__name__ for m in modes]


def describe_state() -> dict[str, Any]:
    """All the state that compiled code depends on, as JSON values under readable names.

    The thread count is left out, as kernels ask for it on each call. `state_checker` still notices that it has changed,
    and the compiled code is then loaded again.
    """
    native = json.loads(_guards.GlobalStateGuard().__getstate__())
    del native["num_threads"]
    autocast = {
        f"autocast on {device}": str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else "off"
        for device in ("cpu", "cuda")
    }
    return {
        **autocast,
        "default dtype": str(torch.get_default_dtype()),
        **{name.replace("_", " "): value for name, value in native.items() if name != "default_dtype"},
        **{name: probe() for name, probe in PROBES.items()},
        "function modes": function_modes(),
    }


def state_checker() -> Callable[[], bool]:
    """A function that checks that the state which GlobalStateGuard covers is still what it is now."""
    return _guards.GlobalStateGuard().check  # type: ignore[no-any-return]


def interceptor() -> str | None:
    """Name the mode or transform that intercepts each op in this thread, if any. It cannot see inside compiled code."""
    if _C._len_torch_dispatch_stack():
        return f"the dispatch mode {type(_C._get_dispatch_stack_at(0)).__name__}"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if _C._is_tracing():
        return "torch.jit.trace"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    foreign = [mode for mode in function_modes() if not mode.startswith("default device")]
    return f"the function mode {foreign[0]}" if foreign else None


def is_transforming() -> bool:
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_fake_tracing() -> bool:
    return any(_C._get_dispatch_mode(key) is not None for key in _C._TorchDispatchModeKey.__members__.values())


def never_traced(function: _F) -> _F:
    """Decorator that keeps an enclosing `torch.compile` from starting a trace at the function or any that it calls."""
    names = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
    apply, strategy, skip = found = [private(f"_C._dynamo.eval_frame.{name}") for name in names]
    if all(each is not None for each in found):
        apply(function.__code__, strategy(skip, skip))
    return function


def tensor_checker(
    tensors: Sequence[torch.Tensor], sizes: Sequence[Sizes], strides: Sequence[Sizes]
) -> Callable[..., bool]:
    """A function that checks that its tensors are distinct and match these, but for sizes and strides set to None."""
    native = _guards.TensorGuards(
        *tensors, dynamic_dims_sizes=[list(s) for s in sizes], dynamic_dims_strides=[list(s) for s in strides]
    )
    return native.check  # type: ignore[no-any-return]


_KINDS: dict[int, str] = {}


def tensor_kind(tensor: torch.Tensor) -> str:
    """The dispatch keys that say how a tensor's bytes are to be read: sparse, conjugate, quantised and so on."""
    keys = _C._dispatch_keys(tensor)
    raw = keys.raw_repr()
    if raw not in _KINDS:
        names = str(keys).removeprefix("DispatchKeySet(").removesuffix(")").split(", ")
        _KINDS[raw] = " ".join(name for name in names if not name.startswith(("Autograd", "Autocast", "ADInplace")))
    return _KINDS[raw]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether sizes, strides and bytes fully describe the tensor."""
    is_special = tensor.is_quantized or tensor.is_nested or has_own_dispatch(type(tensor))
    return tensor.layout is torch.strided and not is_special and not torch.nn.parameter.is_lazy(tensor)


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    """Whether the tensor subclass has its own `__torch_dispatch__`, which a compiler then traces."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def without_torch_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with tensor subclasses treated as plain tensors while it runs."""

    def call(*args: Any) -> Any:
        with _C.DisableTorchFunctionSubclass():
            return function(*args)

    return call


def bytes_of(tensor: torch.Tensor) -> bytes:
    """A dense tensor's values, even in the middle of a trace."""
    with torch.utils._python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        return ctypes.string_at(values.data_ptr(), values.nbytes)


def is_bookkeeping(owner: Any, name: str) -> bool:
    """Whether torch or this package sets the attribute as the object is used, with no effect on what it does next."""
    is_context = isinstance(owner, torch.autocast | torch.utils._contextlib._DecoratorContextManager)
    return name.startswith(("_magi_", "_dynamo_")) or (is_context and name.startswith("prev"))


# Dynamo's settings that trade correctness for speed, or change what the traced code means. Every trace runs with these
# values, whatever the process has chosen.
PINNED_DYNAMO_SETTINGS = {
    "replay_side_effects": True,
    "guard_nn_modules": True,
    "skip_guards_on_constant_func_defaults": False,
    "_unsafe_skip_fsdp_module_guards": False,
    "do_not_emit_runtime_asserts": False,
    "install_free_tensors": False,
    "prepare_freezing": False,
    "capture_autograd_function": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": False,
    "graph_break_on_nn_param_ctor": True,
    "constant_fold_autograd_profiler_enabled": False,
    "use_numpy_random_stream": True,
    "numpy_default_float": "float64",
    "numpy_default_complex": "complex128",
    "numpy_default_int": "int64",
}
if release() < (2, 14):  # later it does nothing, and reading it warns
    PINNED_DYNAMO_SETTINGS["enable_faithful_generator_behavior"] = True
_DYNAMO = "torch._dynamo.config"
_ENTRIES = name_in(_DYNAMO, "_config")  # every module of settings keeps them under this name
# Settings that do not affect a program: they concern logs and limits, or `capturing.compile_session` sets them.
_IDLE_IN_DYNAMO = (
    *("limit", "verbose", "log_", "repro_", "debug_dir", "profil", "suppress_errors", "error_on_recompile"),
    *("capture_scalar_outputs", "capture_dynamic_output_shape_ops", "allow_unspec_int_on_nn_module", "specialize_"),
    *("automatic_dynamic_local_pgo", "assume_static_by_default", "record_runtime_overhead", "skip_nnmodule_hook"),
    *("skip_no_tensor_aliasing", "skip_tensor_guards"),
)
_SETTINGS_MODULES = ("torch._inductor.config", "torch._functorch.config", "torch.fx.experimental._config")
_SETTINGS_VARIABLES = ("TORCHINDUCTOR_", "INDUCTOR_", "ATEN_CPU_CAPABILITY")
_HARMLESS = ("cache", "compile_threads", "worker", "cxx", "trace.", "progress")


def compiler_settings() -> dict[str, Any]:
    """The settings of Dynamo, AOTAutograd and Inductor where they are not the defaults.

    A settings module that nobody imported can differ from its defaults only through the environment.
    """
    found: dict[str, Any] = {name: text for name, text in os.environ.items() if name.startswith(_SETTINGS_VARIABLES)}
    for module_name in _SETTINGS_MODULES:
        found.update({f"{module_name}.{name}": value for name, value in _changed_settings(module_name).items()})
    found.update({f"{_DYNAMO}.{name}": value for name, value in _changed_in_dynamo().items()})
    return {name: value for name, value in found.items() if not any(word in name.lower() for word in _HARMLESS)}


def changed_settings() -> dict[str, dict[str, Any]]:
    """The settings of torch's config modules that the program has changed, by module."""
    return {name: _changed_settings(name) for name in (*_SETTINGS_MODULES, _DYNAMO)}


def dynamo_setting_probes() -> list[tuple[Callable[[], Any], Any]]:
    """A reader and the current value for each non-default setting of Dynamo's that is part of the cache key."""
    return [
        (functools.partial(getattr, sys.modules[_DYNAMO], name), copy.copy(value))
        for name, value in _changed_in_dynamo().items()
    ]


def _changed_in_dynamo() -> dict[str, Any]:
    return {
        name: value
        for name, value in _changed_settings(_DYNAMO).items()
        if name not in PINNED_DYNAMO_SETTINGS and not any(word in name for word in (*_IDLE_IN_DYNAMO, *_HARMLESS))
    }


def _changed_settings(module_name: str) -> dict[str, Any]:
    found = {}
    for name, entry in getattr(sys.modules.get(module_name), _ENTRIES, {}).items():
        override = entry.user_override
        value = override.get() if type(override).__name__ == "ContextVar" else override
        if type(value) is not object and value != entry.default:  # a bare object marks "unset"
            found[name] = value
    return found


def describe_gpu(index: int) -> str:
    if index >= torch.cuda.device_count():
        return "absent"
    found = torch.cuda.get_device_properties(index)
    return f"{found.name} sm_{found.major}{found.minor}, {found.multi_processor_count} SMs, Triton {_triton_version()}"


def _triton_version() -> str:
    """Triton's version. It is read from the source if possible, which spares a restart the import."""
    try:
        if "triton" not in sys.modules and (spec := importlib.util.find_spec("triton")) and spec.origin:
            if found := re.search(
                r"^__version__ = ['\"](.+)['\"]$", Path(spec.origin).read_text("utf-8"), re.MULTILINE
            ):
                return found[1]
        return str(importlib.import_module("triton").__version__)
    except (ImportError, OSError):
        return "absent"


def generator_states(is_wanted: Callable[[int], bool]) -> dict[torch.Generator, torch.Tensor]:
    """The states of the default generators of the CPU and of the GPUs whose index `is_wanted`.

    GPUs are left out until CUDA is initialised, and during a CUDA graph capture, when they cannot be read.
    """
    generators = [torch.default_generator]
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        generators += [each for index, each in enumerate(torch.cuda.default_generators) if is_wanted(index)]
    return {generator: generator.get_state() for generator in generators}
