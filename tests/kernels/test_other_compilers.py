"""Our C++ with other compilers than this machine's GCC. The fixture `library` takes the kernels' own tests to them."""

import sysconfig

import emulated
import pytest
from support import ROOT, is_hit, require_programs, run

pytestmark = pytest.mark.slow

STANDARDS = {"dispatcher.c": ("-x", "c"), "runner.cpp": ("-std=c++17",)}


@pytest.mark.parametrize("compiler", ["clang++", emulated.COMPILER])
@pytest.mark.parametrize("name", STANDARDS)
def test_the_extensions_compile(compiler, name, tmp_path):
    require_programs(compiler)
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{ROOT}/magi_compiler/kernels/cpu/common"]
    flags = [*STANDARDS[name], "-O2", "-fPIC", "-Wall", "-Werror", *includes]
    run(compiler, *flags, "-c", ROOT / "csrc" / name, "-o", tmp_path / "built.o")


MODEL = """
    layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, activation="gelu", batch_first=True)
    def forward(x):
        y = layer(x)
        return y, y.square().mean(), y.amax()  # whole reductions keep a partial result for each thread

    model, x = magi_compile(forward), torch.randn(8, 300, 128)
    with torch.no_grad():
        for threads in (2, 1, 3):
            torch.set_num_threads(threads)
            for found, expected in zip(model(x), forward(x)):
                same(found, expected)
    emit(model)
"""


def test_a_model_that_clang_built_agrees_with_eager_on_any_number_of_threads(project):
    require_programs("clang++")
    project.write("main.py", MODEL)
    variables = {"CXX": "clang++", "MAGI_COMPILE_BACKEND": "inductor"}
    found = project.run(**variables)
    assert found["piece_compiles"] and not found["eager_calls"] and not found["notes"]
    assert is_hit(project.run(**variables))
