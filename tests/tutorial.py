"""Run an example, and compare its `result` with that of the same script without `magi_compile`.

Eager's result is kept in the working directory, so that a second run is only a restart.
"""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

import magi_compiler


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert found == expected, (found, expected)
    else:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    script, kept = sys.argv.pop(), Path("eager.pt")
    found = runpy.run_path(script, run_name="__main__")["result"]
    if not kept.exists():
        without = mock.patch.multiple(magi_compiler, magi_compile=lambda model: model, explain=type)
        with without, contextlib.redirect_stdout(io.StringIO()):
            torch.save(runpy.run_path(script, run_name="__main__")["result"], kept)
    assert_same(found, torch.load(kept))
