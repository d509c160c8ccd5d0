"""ATen's CUDA kernels, replaced by its CPU kernels on the same memory."""

import warnings

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves, tree_map

from cuda_stand_in import attention, driver, kernels

# These launch nothing, so the real ones work.
_KEPT = {
    *("empty", "empty_strided", "as_strided", "view", "_reshape_alias", "resize_", "set_", "record_stream", "unfold"),
    *("is_set_to", "_local_scalar_dense", "view_as_real", "view_as_complex", "_fused_sdp_choice"),
    *("_efficientzerotensor", "is_pinned", "_pin_memory"),
    "cauchy_",  # it fails, but first takes its numbers from the real CUDA generator, which a test needs
}
_COMPOSITES = ("aten::convolution", "aten::convolution_backward")  # which would go to cuDNN
_WAITING = {"nonzero", "masked_select", "equal", "_unique2", "bincount", "unique_consecutive"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "addmv", "dot", "_addmm_activation", "_int_mm", "_scaled_mm"}
_library = torch.library.Library("aten", "IMPL")


def _on_host(value):
    """The same bytes as a CPU tensor. It does not own them, just as a captured kernel does not."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        value.set_offset(value.get_offset() + 4)
        return torch.Generator().manual_seed(value.initial_seed() + value.get_offset())
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=value.dtype, device="cpu")
        alias.set_(raw, value.storage_offset(), value.shape, value.stride())
        torch._C._set_conj(alias, value.is_conj())
        torch._C._set_neg(alias, value.is_neg())
    return alias


def _addresses(values):
    return (each.data_ptr() for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_cuda)


def _stream(device):
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if device.index is None else device.index)


def _copy(to, source, non_blocking=False):
    driver.counts["copies"] += 1
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=to.dtype, device="cpu")
    device = (to if to.is_cuda else source).device
    if to.is_cuda != source.is_cuda and not non_blocking:
        _wait_for(device)
    if driver.State.computes:
        aliases = _on_host(to), _on_host(source)
        driver.issue(lambda: torch.Tensor.copy_(*aliases), _stream(device), _addresses([to, source]))
    return to


def _wait_for(device):
    torch.cuda.current_stream(device).synchronize()


def _rms_norm(op, given):
    x, dims, weight = given["input"].float(), tuple(range(-len(given["normalized_shape"]), 0)), given.get("weight")
    scale = (x.square().mean(dims, keepdim=True) + (given.get("eps") or torch.finfo(x.dtype).eps)).rsqrt()
    return (x * scale * (1 if weight is None else weight)).to(given["input"].dtype), scale


def _rms_norm_backward(op, given):
    dims, weight = tuple(range(-len(given["normalized_shape"]), 0)), given["weight"]
    normed, gradient = given["input"].float() * given["rstd"], given["grad_out"].float()
    weighted = gradient if weight is None else gradient * weight
    of_input = (weighted - normed * (weighted * normed).mean(dims, keepdim=True)) * given["rstd"]
    of_weight = None if weight is None else (gradient * normed).sum_to_size(weight.shape).to(weight.dtype)
    return of_input.to(given["input"].dtype), of_weight


_CUDA_ONLY = {**attention.KERNELS, "_fused_rms_norm": _rms_norm, "_fused_rms_norm_backward": _rms_norm_backward}


class _Kernel:
    def __init__(self, op, name):
        self.op, self.name, arguments = op, name, op._schema.arguments
        self.names = [each.name for each in arguments]
        self.written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
        aliased = {frozenset(each.alias_info.before_set): each.name for each in arguments if each.alias_info}
        self.returned = [r.alias_info and aliased[frozenset(r.alias_info.before_set)] for r in op._schema.returns]
        self.results = {}  # of earlier calls that were skipped

    def __call__(self, *args, **kwargs):
        driver.counts["aten"] += 1
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        return self._compute(given) if driver.State.computes else self._skip(given)

    def _skip(self, given):
        """Results of the right shapes, for about the time that a real launch takes the host."""
        if len(self.returned) == 1 and self.returned[0] and given[self.returned[0]].numel():
            return given[self.returned[0]]
        key = tuple(map(_describe, given.values()))
        if key not in self.results or any(self.returned):
            self.results[key] = self._compute(given)
        found = self.results[key]
        return tuple(map(_empty_like, found)) if isinstance(found, tuple) else _empty_like(found)

    def _compute(self, given):
        device = self._device(given)
        if self.name in _WAITING or (self.name == "index" and any(map(_is_mask, given["indices"]))):
            _wait_for(device)
        if self.name in _PRODUCTS:
            driver.use_workspace(torch, device)
        is_captured = driver.is_capturing(_stream(device))
        random_state = torch.get_rng_state() if is_captured else None
        results = self._run(used := self._aliases(given, is_rehearsal=is_captured))  # a capture needs their shapes
        for name in self.written:
            if isinstance(given.get(name), torch.Tensor) and given[name].shape != used[name].shape:
                _on_host(given[name].resize_(used[name].shape)).copy_(used[name])
        outputs = [
            given[alias] if alias else tree_map(lambda each: _empty_like(each, device), result)
            for alias, result in zip(self.returned, results, strict=True)
        ]
        targets = [None if alias else tree_map(_on_host, x) for alias, x in zip(self.returned, outputs, strict=True)]
        if is_captured:
            torch.set_rng_state(random_state)
            live = self._aliases(given, is_rehearsal=False)
            driver.record(lambda: _deliver(targets, self._run(live)), _addresses([given, outputs]))
        else:
            _deliver(targets, results)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _device(self, given):
        tensors = (each for each in tree_leaves(given) if isinstance(each, torch.Tensor))
        may_be_on_host = "index" in self.name or "attention_backward" in self.name
        devices = {each.device for each in tensors if each.is_cuda or (each.dim() and not may_be_on_host)}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} in {self.name}")
        return devices.pop() if devices else given["device"]

    def _aliases(self, given, is_rehearsal):
        """A rehearsal writes to copies. So does a kernel that will resize an empty `out`."""
        found = {name: tree_map(_on_host, value) for name, value in given.items()}
        found = tree_map(self._harmless, found) if is_rehearsal else found
        for name in found.keys() & self.written:
            if is_rehearsal or (isinstance(found[name], torch.Tensor) and not found[name].numel()):
                found[name] = tree_map(lambda each: each if each is None else each.clone(), found[name])
        return found

    def _harmless(self, value):
        """During a capture, an index or a divisor may not have been computed yet."""
        if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
            return value
        return torch.full_like(value, any(word in self.name for word in ("div", "remainder", "fmod")))

    def _run(self, aliases):
        with torch._C._DisableAutocast():
            if self.name in _CUDA_ONLY:
                results = _CUDA_ONLY[self.name](self.op, aliases)
            else:
                arguments = self.op._schema.arguments
                positional = [aliases[each.name] for each in arguments if not each.kwarg_only and each.name in aliases]
                # A number that torch has wrapped in a tensor arrives as a number, which only some ops take back.
                is_wrapped = self.name.startswith(("remainder", "bitwise")) and not torch.is_tensor(positional[-1])
                op = self.op.overloadpacket if is_wrapped else self.op
                results = op(*positional, **dict(list(aliases.items())[len(positional) :]))
        if self.name == "convolution":
            results = _laid_out_as_by_cudnn(results, aliases["input"], aliases["weight"])
        return [results] if len(self.returned) == 1 else list(results or ())


def _laid_out_as_by_cudnn(result, *operands):
    """The CPU keeps channels last only in two dimensions, or in some dtypes."""
    is_last = torch.channels_last_3d in map(suggest_memory_format, operands)
    return result.contiguous(memory_format=torch.channels_last_3d) if is_last else result


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else value


def _is_mask(index):
    return index is not None and index.dtype is torch.bool


def _empty_like(value, device=None):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device or value.device)


def _deliver(targets, results):
    for target, result in zip(targets, results, strict=True):
        for to, source in zip(tree_leaves(target), tree_leaves(result), strict=False):
            if isinstance(to, torch.Tensor):
                to.copy_(source)


def _hide_from_dynamo(function):
    """Where `torch.compile` runs a frame eagerly, it would trace this function and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def install(torch):
    _hide_from_dynamo(_Kernel.__call__)
    _hide_from_dynamo(_copy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for qualified in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_COMPOSITES}:
            namespace, _, full_name = qualified.partition("::")
            name, _, overload = full_name.partition(".")
            op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
            if namespace == "aten" and name not in _KEPT and op is not None:
                _library.m.impl(full_name, "CUDA", _Kernel(op, name), False)
        _library.m.impl("copy_", "CUDA", _copy, False)
    driver.record_graphs(torch)
    driver.set_hook("interpret", kernels.launch)
    driver.set_hook("update", kernels.update)
