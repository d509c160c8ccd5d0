"""Formatting `old -> new` for messages, shortened so that the part that differs is never cut off."""

import os

_WHOLE = 100  # texts up to this length are shown as they are
_CONTEXT = 24  # how much is kept of what longer ones share, on each side of the difference


def contrast(old: object, new: object) -> str:
    """Format a change as `old -> new`. Long texts lose most of their common prefix and suffix."""
    texts = [str(old), str(new)]
    if max(map(len, texts)) > _WHOLE:
        head = os.path.commonprefix(texts)
        tail = os.path.commonprefix([text[len(head) :][::-1] for text in texts])[::-1]
        before, after = _end_of(head), _end_of(tail[::-1])[::-1]
        texts = [before + shortened(text[len(head) : len(text) - len(tail)]) + after for text in texts]
    return " -> ".join(texts)


def shortened(text: str) -> str:
    return text if len(text) <= _WHOLE else f"{text[: _WHOLE - 3]}..."


def _end_of(text: str) -> str:
    """The last few characters of a long text after "...", cut at a word boundary if there is one."""
    if len(text) <= _CONTEXT + 3:
        return text
    end = text[-_CONTEXT:]
    return "..." + end[max(end.find(" "), 0) :]
