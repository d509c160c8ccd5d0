"""Launching Inductor's Triton kernels, each of which is autotuned among its stored cubins on its first call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import cuda_launch
from magi_compiler.fingerprint.digests import digest
from magi_compiler.kernels.autotune import TimedCandidate, Tuner
from magi_compiler.kernels.cuda import timing
from magi_compiler.runtime.functions import instantiate


class TritonSite:
    """One Triton kernel on one device. Generated code calls `run`, with that device current.

    It is autotuned on the real operands, since made-up ones could trip an assert on the device.
    """

    def __init__(
        self, name: str, kernel: cuda_launch.KernelCandidates, files: Mapping[str, bytes], tuner: Tuner
    ) -> None:
        self._title = f"{name} #{digest(*(each.cubin for each in kernel.candidates))[:8]}"
        self._candidates, self._written = {each.name: each for each in kernel.candidates}, kernel.written
        self._files, self._tuner = files, tuner
        self._cubin, self._chosen = functools.cache(self._load), kernel.candidates[0].name
        self.run: Callable[..., None] = self._first_run

    def _load(self, name: str) -> Callable[..., None]:
        return cuda_launch.load(self._files[self._candidates[name].cubin], *self._candidates[name].launch)

    def _launcher(self, name: str) -> Callable[..., None]:
        launch = self._cubin(name)
        if self._written is not None:  # a user's kernel may be given a tensor on the host
            launch = cuda_launch.for_gpu_tensors(launch)
        return instantiate(self._candidates[name].source, {"__launch": launch})

    def launching_through(self, replace: Callable[..., Callable[..., None]]) -> Callable[..., None]:
        """A function like `run` that launches through `replace(launcher, types, scratch)`. See `cuda_launch.load`."""
        _, _, source, (*_, types, scratch) = self._candidates[self._chosen]
        return instantiate(source, {"__launch": replace(self._cubin(self._chosen), types, scratch)})

    def _first_run(self, *args: Any, stream: int) -> None:
        names = list(self._candidates)
        if (name := self._tuner.choose_on_gpu(self._title, names, lambda: self._fastest(args, stream))) is not None:
            self._chosen, self.run = name, self._launcher(name)
        self._launcher(self._chosen)(*args, stream=stream)

    def _fastest(self, args: Sequence[Any], stream: int) -> str:
        """The name of the fastest cubin. Each timing starts from copies of what the kernel writes to."""
        operands, copies = _with_copies(args, self._written)

        def restore() -> None:
            for copy, original in copies:
                copy.copy_(original)

        launches = {
            name: functools.partial(self._launcher(name), *operands, stream=stream) for name in self._candidates
        }
        return timing.fastest({name: TimedCandidate(launch, restore) for name, launch in launches.items()})


def _with_copies(args: Sequence[Any], written: Sequence[int] | None) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
    """The arguments, with fresh memory for those that may be written to; and each such block with its original.

    `written` is None for a user's kernel, which may write to any tensor, and anywhere in that tensor's storage.
    """
    operands, copies = list(args), []
    for at, tensor in enumerate(args):
        if isinstance(tensor, Tensor) and (written is None or at in written):
            whole = tensor.untyped_storage().nbytes() // tensor.itemsize
            start, count = (0, whole) if written is None else (tensor.storage_offset(), tensors.span(tensor))
            original = tensor.detach().as_strided((count,), (1,), start)
            copies.append((copy := torch.empty_like(original), original))
            operands[at] = copy[tensor.storage_offset() - start :]
    return operands, copies
