"""Finding the code that tracing runs for an op that was defined through `torch.library.Library`, or in C++.

The dispatcher does not give a kernel back, but it lists the file that registered each one. That is enough for an op of
an installed package, such as torchvision's `roi_align`. A backward from `register_autograd` is found by its class.
"""

import re
import sys
import types
from typing import Any, NamedTuple

import torch

from magi_compiler._torch import library
from magi_compiler._torch.names import word_in
from magi_compiler._torch.versions import is_installed_file

_BACKWARD_CLASS = word_in("torch._library.autograd", "GeneratedBackwardFor_")
_REGISTRATION = re.compile(r"^([A-Z]\w+)(?:\[alias\])?(?: \(inactive\))?: registered at (.*?):\d+", re.MULTILINE)
_TRACED_KEYS = ("Meta", "CompositeImplicit", "Autocast", "Autograd")


class _Registration(NamedTuple):
    overload: str
    key: str
    file: str  # where it was registered


def is_out_of_reach(name: str, with_backward: bool) -> bool:
    """Whether tracing the op runs code that no fingerprint covers."""
    if not library.has_hidden_parts(name, with_backward):
        return False
    kernels = [each for each in _traced_kernels(name) if with_backward or not each.key.startswith("Autograd")]
    return not kernels or not all(_home_of(name, each) or _backward_class(name, each) for each in kernels)


def package_parts(name: str) -> list[Any]:
    """List what to fingerprint of the op: its traced kernels, and its package's version and registering functions."""
    kernels = [(each, _home_of(name, each)) for each in _traced_kernels(name)]
    parts: list[Any] = [f"{each.overload} {each.key} {home and home.__name__}" for each, home in kernels]
    for home in dict.fromkeys(home for _, home in kernels if home is not None):
        parts.append(str(sys.modules[_namespace(name)].__version__))
        parts += [each for each in vars(home).values() if isinstance(each, types.FunctionType)]
    return parts


def backward_parts(name: str) -> list[Any]:
    """The functions that `register_autograd` made for the op. Their closures hold those that it was given."""
    classes = filter(None, (_backward_class(name, each) for each in _traced_kernels(name)))
    return [function for kind in classes for function in (kind.forward, kind.backward)]


def _traced_kernels(name: str) -> list[_Registration]:
    """The op's kernels that tracing runs, but for `register_fake`'s. Empty for a `custom_op`, which holds its own."""
    if library.definition_of(name) is not None:
        return []
    found = [
        _Registration(schema.overload_name or "default", key, file)
        for schema in library.schemas_of(name)
        for key, file in _REGISTRATION.findall(library.kernel_table(f"{name}.{schema.overload_name}".rstrip(".")))
        if key.startswith(_TRACED_KEYS)
    ]
    return [each for each in found if not (each.key == "Meta" and library.has_fake_kernel(name))]


def _namespace(name: str) -> str:
    return name.partition("::")[0]


def _home_of(name: str, kernel: _Registration) -> types.ModuleType | None:
    """The module that registered the kernel, if it is in the installed package after which the op is named."""
    package = sys.modules.get(_namespace(name))
    members = getattr(package, "__dict__", {})
    if "__version__" not in members or not is_installed_file(str(members.get("__file__"))):
        return None
    if kernel.file.endswith((".cpp", ".cc", ".cu", ".mm")):
        return package
    modules = (each for path, each in list(sys.modules.items()) if path.partition(".")[0] == _namespace(name))
    return next((each for each in modules if getattr(each, "__dict__", {}).get("__file__") == kernel.file), None)


def _backward_class(name: str, kernel: _Registration) -> Any:
    """The `autograd.Function` behind the kernel. None unless `register_autograd` gave the op its only backward."""
    rivals = [each for each in _traced_kernels(name) if each.key.startswith("Autograd")]
    if kernel.key != "Autograd" or [each for each in rivals if each.overload == kernel.overload] != [kernel]:
        return None
    wanted = f"{_BACKWARD_CLASS}{name.replace('::', '_')}_{kernel.overload}"
    classes = [each for each in torch.autograd.Function.__subclasses__() if each.__name__ == wanted]
    return classes[0] if len(classes) == 1 else None
