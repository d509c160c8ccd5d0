"""Shortcuts for the logits processors of `generate()` that search or sort the whole vocabulary at each step, on a CPU.

What is known of a processor here is only a hint. In each `generate()`, a shortcut must first give the processor's own
result, bit for bit, in each of its phases, such as before and after a minimum length. Otherwise the processor runs.
"""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

MAKE_PROCESSORS = "_get_logits_processor"  # the method that gives `generate()` its list of them
_HOME = "transformers.generation.logits_process"

# Given a processor, the length of the text and the scores: its phase, and its result or None to let it run.
Shortcut = Callable[[Any, int, Tensor], tuple[bool, Tensor | None]]


def _suppressed(scores: Tensor, tokens: Tensor, is_active: bool) -> tuple[bool, Tensor]:
    return is_active, scores.scatter(1, tokens.expand(len(scores), -1), -math.inf) if is_active else scores.clone()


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
    """Return transformers' list of logits processors as one that takes the shortcuts, if any processor has one."""
    is_stock = _stock_name(processors) == "LogitsProcessorList"
    if is_stock and any(_stock_name(each) in _SHORTCUTS for each in processors):
        stock: Any = type(processors)
        return _subclass_of(stock)(processors)
    return processors


def _stock_name(value: Any) -> str:
    return type(value).__name__ if type(value).__module__ == _HOME else ""


@functools.cache
def _subclass_of(stock: Any) -> Any:
    class LogitsProcessorList(stock):
        def __init__(self, *processors: Any) -> None:
            super().__init__(*processors)
            self.has_matched: dict[tuple[Any, bool], bool] = {}  # by processor and phase

        def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            for processor in self:
                phase, result = _by_shortcut(processor, input_ids, scores)
                if result is not None and self.has_matched.get((processor, phase)):
                    scores = result
                    continue
                scores = stock([processor])(input_ids, scores, **kwargs)
                if result is not None:
                    self.has_matched.setdefault((processor, phase), torch.equal(result, scores))
            return scores

        def __reduce__(self) -> Any:
            return stock, (list(self),)

    return LogitsProcessorList


def _by_shortcut(processor: Any, input_ids: Tensor, scores: Tensor) -> tuple[bool, Tensor | None]:
    shortcut = _SHORTCUTS.get(_stock_name(processor))
    if shortcut is not None and type(scores) is Tensor and scores.is_cpu and scores.dtype is torch.float32:
        with suppress(AttributeError, IndexError, RuntimeError, TypeError):  # as for a token beyond the vocabulary
            return shortcut(processor, input_ids.shape[-1], scores)
    return False, None
