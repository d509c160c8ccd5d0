"""Triton kernels. The worked example is also run by test_examples.py."""

import pytest
import torch
from support import ROOT, is_hit

pytest.importorskip("triton")
EXAMPLE = ROOT / "examples" / "triton_rmsnorm.py"


def test_the_example_compiles_for_sm_80_and_sm_90(project, tmp_path):
    project.write(
        "main.py",
        f"""
        import runpy, triton
        from triton.backends.compiler import GPUTarget
        example, found = runpy.run_path({str(EXAMPLE)!r}), []
        scalars = dict(width="i32", eps="fp32", BLOCK="constexpr", scale="*fp32", by_weight="*fp32")
        for kernel in (example["forward_kernel"], example["backward_kernel"]):
            signature = {{name: scalars.get(name, "*bf16") for name in kernel.arg_names}}
            for arch in (80, 90):
                source = triton.compiler.ASTSource(kernel, signature, {{"BLOCK": 1024}})
                built = triton.compile(source, target=GPUTarget("cuda", arch, 32)).asm
                found.append(f".target sm_{{arch}}" in built["ptx"] and built["cubin"].startswith(b"\\x7fELF"))
        print(json.dumps(dict(found=found)))
        """,
    )
    assert project.run(TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path / "triton")["found"] == [True] * 4


@pytest.mark.gpu
@pytest.mark.slow
def test_the_example_runs_on_a_device_and_restarts(project):
    for traces in (2, 0):
        output, errors = project.start(EXAMPLE, MAGI_COMPILE_BACKEND="inductor").communicate()
        assert f"traces {traces}," in output, errors


DIRECT = """
    import triton, triton.language as tl
    DEVICE = os.environ["DEVICE"]

    @triton.jit
    def amount():
        return {amount}

    @triton.jit
    def add(x, out, size, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < size) + amount(), at < size)

    @triton.jit
    def double(x, out, size, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < size) * 2, at < size)

    if DEVICE == "cpu":  # Dynamo does not trace an interpreted kernel, so only the launch is interpreted
        import torch.utils._triton
        torch.utils._triton.has_triton = lambda **_: True
        from triton.runtime.interpreter import InterpretedFunction
        triton.JITFunction.run = lambda self, *args, **kwargs: InterpretedFunction(self.fn).run(*args, **kwargs)
        triton.JITFunction.__call__ = lambda self, *args: self.fn(*args)

    kernel = add

    class Layer(nn.Module):
        def forward(self, x):
            out = torch.empty_like(x)
            kernel[((x.numel() + 3) // 4,)](x.sin(), out, x.numel(), BLOCK=4)
            return out.cos()

    model = magi_compile(nn.Sequential(Layer(), Layer(), Layer()), dynamic_arg_dims={{"input": 0}})
    for kernel in (add, add, double):
        for size in (6, 11):
            x = torch.randn(size, device=DEVICE)
            same(model(x), model.forward.original(x))
    emit(model)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_kernel_called_directly_is_traced_and_editing_it_is_a_miss(project, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the same runs on the device")
    variables = {"DEVICE": device, "MAGI_COMPILE_BACKEND": "eager" if device == "cpu" else "inductor"}
    project.write("main.py", DIRECT.format(amount=1))
    cold = project.run(**variables)
    assert (cold["traces"], cold["pieces"], cold["unique_pieces"], cold["notes"]) == (2, 3, 1, [])
    assert is_hit(project.run(**variables))
    project.write("main.py", DIRECT.format(amount=2))
    edited = project.run(**variables)
    assert (edited["traces"], edited["piece_compiles"]) == (1, 1), edited["reasons"]
    assert "Triton kernel add" in edited["reasons"][0]
