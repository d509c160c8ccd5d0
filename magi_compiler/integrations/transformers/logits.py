"""Shortcuts for the logits processors of `generate()` that search or sort the whole vocabulary at each step, on a CPU.

What is known of a processor here is only a hint. In each `generate()`, a shortcut must first give the processor's own
result, bit for bit, in each of its phases, such as before and after a minimum length. Otherwise the processor runs.
"""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from magi_compiler._torch.state import interceptor
from magi_compiler.integrations.transformers.stock import is_stock

MAKE_PROCESSORS = "_get_logits_processor"  # the method that gives `generate()` its list of them
_HOME = "transformers.generation.logits_process"

# Given a processor, the length of the text and scores to overwrite: its phase, and its result or None to let it run.
Shortcut = Callable[[Any, int, Tensor], tuple[bool, Tensor | None]]


def _suppressed(scores: Tensor, tokens: Tensor, is_active: bool) -> tuple[bool, Tensor]:
    if is_active:
        numpy.from_dlpack(scores)[:, [each for each in tokens.tolist() if each >= 0]] = -math.inf
    return is_active, scores


def _top_p(warper: Any, _: int, scores: Tensor) -> tuple[bool, Tensor | None]:
    """Apply top-p, sorting only the tokens that an earlier processor, usually top-k, has left in some row."""
    columns = (scores.amax(0) != -math.inf).nonzero()[:, 0]
    if not warper.min_tokens_to_keep < len(columns) < scores.size(1) // 4 or warper.filter_value != -math.inf:
        return False, None
    values, order = scores[:, columns].sort()
    is_dropped = values.softmax(-1).cumsum(-1) <= 1 - warper.top_p
    is_dropped[:, -warper.min_tokens_to_keep :] = False
    splits_a_tie = (values[:, 1:] == values[:, :-1]) & (is_dropped[:, 1:] != is_dropped[:, :-1])
    if splits_a_tie.any():  # which of the equal scores stay depends on the sort
        return False, None
    return True, torch.full_like(scores, -math.inf).scatter_(
        1, columns[order], values.masked_fill(is_dropped, -math.inf)
    )


_SHORTCUTS: dict[str, Shortcut] = {
    "MinLengthLogitsProcessor": lambda it, length, scores: _suppressed(scores, it.eos_token_id, length < it.min_length),
    "MinNewTokensLengthLogitsProcessor": lambda it, length, scores: _suppressed(
        scores, it.eos_token_id, length - it.prompt_length_to_skip < it.min_new_tokens
    ),
    "SuppressTokensLogitsProcessor": lambda it, _, scores: _suppressed(scores, it.suppress_tokens, True),
    "SuppressTokensAtBeginLogitsProcessor": lambda it, length, scores: (
        False,
        None if length == it.begin_index else scores,
    ),
    "TopPLogitsWarper": _top_p,
}


def with_shortcuts(processors: Any) -> Any:
    """Convert a `LogitsProcessorList` to a subclass with faster versions of its processors, if any has one."""
    may_replace = _stock_name(processors) == "LogitsProcessorList" and interceptor() is None
    if may_replace and any(_stock_name(each) in _SHORTCUTS for each in processors):
        stock: Any = type(processors)
        return _subclass_of(stock)(processors)
    return processors


def processed(processors: Any, input_ids: Tensor, scores: Tensor, may_overwrite: bool) -> Tensor:
    """Apply a list of logits processors to the scores. With `may_overwrite`, they may be changed in place."""
    has_shortcuts = may_overwrite and hasattr(processors, "has_matched")
    return processors.apply(input_ids, scores, True) if has_shortcuts else processors(input_ids, scores)  # type: ignore[no-any-return]


def _stock_name(value: Any) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == _HOME and is_stock(kind.__call__) else ""


@functools.cache
def _subclass_of(stock: Any) -> Any:
    class LogitsProcessorList(stock):
        def __init__(self, *processors: Any) -> None:
            super().__init__(*processors)
            self.has_matched: dict[tuple[int, bool], bool] = {}  # by the processor's id, and phase

        def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            return self.apply(input_ids, scores, False, **kwargs)

        def apply(self, input_ids: Tensor, scores: Tensor, may_overwrite: bool, /, **kwargs: Any) -> Tensor:
            for processor in self:
                # Only a shortcut's phase True writes to the scores.
                may_overwrite = may_overwrite and self.has_matched.get((id(processor), True), False)
                phase, result = _by_shortcut(processor, input_ids, scores, may_overwrite)
                if result is not None and self.has_matched.get((id(processor), phase)):
                    scores, may_overwrite = result, True
                    continue
                scores, may_overwrite = stock([processor])(input_ids, scores, **kwargs), False
                if result is not None:
                    self.has_matched.setdefault((id(processor), phase), torch.equal(result, scores))
            return scores

        def __reduce__(self) -> Any:
            return stock, (list(self),)

    return LogitsProcessorList


def _by_shortcut(processor: Any, input_ids: Tensor, scores: Tensor, may_overwrite: bool) -> tuple[bool, Tensor | None]:
    shortcut = _SHORTCUTS.get(_stock_name(processor))
    if shortcut is not None and type(scores) is Tensor and scores.is_cpu and scores.dtype is torch.float32:
        # A shortcut may fail where the processor does not, as on a token beyond the vocabulary.
        with suppress(AttributeError, BufferError, IndexError, RuntimeError, TypeError, ValueError):
            return shortcut(processor, input_ids.shape[-1], scores if may_overwrite else scores.clone())
    return False, None
