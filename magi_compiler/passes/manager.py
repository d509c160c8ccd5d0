"""The passes that users register."""

from collections.abc import Callable
from typing import Any, Literal

from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError, ConfigError, suggest
from magi_compiler.fingerprint.behaviour import behaviour

Stage = Literal["graph", "piece"]
Pass = Callable[[Any], Any]

_passes: dict[str, tuple[Stage, Pass]] = {}


def register_pass(function: Pass | None = None, *, stage: Stage = "piece", name: str | None = None) -> Any:
    """Have `function(module)` rewrite each `torch.fx.GraphModule` in place, in every later trace. Also a decorator.

    Args:
        stage: "graph" for the whole graph before it is cut, or "piece" for each piece.
        name: for `pass_config.skip_passes` and the report. The default is the function's. A name that is registered
            again keeps its place in the order.
    """
    if stage not in ("graph", "piece"):
        raise ConfigError(f"A pass's stage cannot be {stage!r}. Give 'graph' (before the split) or 'piece'.")
    if function is None:
        return lambda function: register_pass(function, stage=stage, name=name)
    if not callable(function):
        raise ConfigError(
            f"register_pass was given {function!r}. Give a function of a GraphModule; name it with name=."
        )
    _passes[name or getattr(function, "__name__", type(function).__name__)] = (stage, function)
    return function


def unregister_pass(name: str) -> None:
    _require(name)
    del _passes[name]


def _require(name: str) -> None:
    if name not in _passes:
        raise ConfigError(f"There is no pass {name!r}.{suggest(name, _passes)} Passes: {', '.join(_passes) or 'none'}.")


def active(config: CompileConfig, stage: Stage | None = None) -> dict[str, tuple[Stage, Pass]]:
    skipped = config.pass_config.skip_passes
    for name in skipped:
        _require(name)
    return {name: found for name, found in _passes.items() if name not in skipped and stage in (None, found[0])}


def ingredients(config: CompileConfig) -> dict[str, str]:
    return {
        f"pass {name}": f"{stage} pass {number} #{behaviour(function)[:12]}"
        for number, (name, (stage, function)) in enumerate(active(config).items(), 1)
    }


def run(config: CompileConfig, stage: Stage, module: Any) -> None:
    from magi_compiler.passes.fake_values import rewritten

    for name, (_, function) in active(config, stage).items():
        try:
            with rewritten(module):
                if (result := function(module)) is not None and result is not module and hasattr(result, "graph"):
                    raise TypeError("it returned another module, but must change the one that it is given")
        except Exception as error:  # the user's code
            raise CompileError(
                f"The pass {name} failed: {type(error).__name__}: {error}\nFix it, or list it in skip_passes."
            ) from error
