"""What becomes of a piece when the source of a registered kernel does not build."""

from concurrent.futures import Future

import pytest
import torch
from support import close, compiled_and_eager, compiled_only
from torch import nn

from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.errors import CompileError


@pytest.mark.parametrize("error, is_stored", [(toolchain.BuildInterrupted, False), (CompileError, True)])
def test_the_piece_is_used_but_is_stored_only_if_the_source_is_at_fault(error, is_stored, inductor, monkeypatch):
    def run(**counts):
        model, eager = compiled_and_eager(nn.Linear(8, 8))
        with torch.no_grad():
            close(model(x := torch.randn(4, 8)), eager(x))
        return compiled_only(model, **counts)

    failed = Future()
    failed.set_exception(error("The compiler stopped."))
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "build_kernel_libraries", lambda *_: {"in_place.cpp": failed})
        assert "The compiler stopped." in str(run(piece_compiles=1))
    later = run(piece_compiles=0 if is_stored else 1)
    assert is_stored or "The compiler stopped." not in str(later)
    run(traces=0, piece_compiles=0)
