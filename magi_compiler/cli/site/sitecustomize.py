"""Calls `install()` once torch has been imported. A process that never imports torch pays almost nothing.

Any Python that the program starts imports this file, even an old one, so it has no syntax that one would refuse.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _AfterTorch:
    """An import hook that finds torch through the other finders, and wraps its loader to run `install()` after it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        try:
            from magi_compiler.drop_in import install
        except ImportError as error:  # an interpreter of another environment
            print("magi-compiler run:", sys.executable, "keeps torch's own compile:", error, file=sys.stderr)
        else:
            install()


def _import_shadowed_sitecustomize() -> None:
    """Import the user's or system's `sitecustomize`, which ours hides, since Python imports only the first."""
    here, ours = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _import_shadowed_sitecustomize()
