"""An entry records the instruction sets that its code needs, and serves every CPU that has them."""

import re
import subprocess
import sys

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, require_programs, settings

from magi_compiler import CompileConfig, MagiError, cpu, machine, magi_compile
from magi_compiler.cache import keys, manifest
from magi_compiler.cli import main

pytestmark = pytest.mark.skipif(not cpu.is_x86(), reason="the levels are those of x86-64")
X = torch.randn(4, 8)
V3, V4 = cpu.of_level("x86-64-v3"), cpu.of_level("x86-64-v4")
needs_avx512 = pytest.mark.skipif(not V4 <= cpu.features(), reason="needs AVX-512")


@pytest.fixture
def move_to(monkeypatch):
    """Pretend to be on a CPU with these instruction sets."""

    def move(sets):
        monkeypatch.setattr(cpu, "features", lambda: frozenset(sets))
        monkeypatch.setitem(keys.machine_ingredients(), "CPU features", " ".join(sorted(sets)))

    return move


def started(dtype=torch.float32, **values):
    model, eager = compiled_and_eager(Stack(depth=1).requires_grad_(False).to(dtype), config_patch=settings(**values))
    close(model(X.to(dtype)), eager(X.to(dtype)), **({} if dtype is torch.float32 else {"rtol": 0.05, "atol": 0.05}))
    return model


def needs(model):
    """Those of the newest entry."""
    return keys.instruction_sets(manifest.read(model.forward.target.cache.store, "Stack").listings[0].ingredients)


def disassembled(model, folder):
    target = model.forward.target
    files = [
        each for name in target.variants[0].program.glue.entries for each in target.cache.artifact(name).files.values()
    ]
    for number, binary in enumerate(files):
        (folder / f"{number}.so").write_bytes(binary)
    return subprocess.check_output(["objdump", "-d", *(folder / f"{n}.so" for n in range(len(files)))], text=True)


def test_cpuid_agrees_with_the_compiler():
    macros = subprocess.check_output(
        [machine.wanted_compiler(), "-march=native", "-dM", "-E", "-xc++", "/dev/null"], text=True
    )
    known = (V4 | {"avx512vnni", "avx512bf16", "avxvnni", "amx-tile", "gfni", "sha", "sse4a"}) - {"cx16", "sahf"}
    assert {name for name in known if f" {cpu.macro_of(name)} " in macros} == known & cpu.features()


def test_a_set_counts_only_if_the_system_saves_its_registers():
    everything = {saved: cpu.from_cpuid(lambda *_: (2**32 - 1,) * 4, saved) for saved in (0x3, 0x7, 0xE7)}
    assert [cpu.highest_level(each) for each in everything.values()] == ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
    assert "amx-tile" not in everything[0xE7]


def test_without_the_extension_the_systems_list_serves(monkeypatch):
    monkeypatch.setitem(sys.modules, "magi_compiler._native", None)
    assert cpu.features.__wrapped__() & V4 == cpu.features() & V4


@needs_avx512
def test_an_entry_serves_the_cpus_that_have_what_it_needs(inductor, move_to, tmp_path, capsys):
    require_programs("objdump")
    here = cpu.features()
    assert needs(model := started()) == V4 and "zmm" in disassembled(model, tmp_path)
    assert not re.search("vdpbf16|vpdpbus|vperm[it]?2?b ", disassembled(model, tmp_path))
    assert needs(model := started(cpu_target="x86-64-v3")) == V3 and compiled_only(model, traces=1)
    assert "ymm" in (code := disassembled(model, tmp_path)) and not re.search(
        r"zmm|%k[0-7]|mm(1[6-9]|[23]\d)|vpternlog", code
    )
    for sets, register in [(V4, "zmm"), (here | {"amx-tile", "apxf"}, "zmm"), (V3 | {"avxvnni"}, "ymm")]:
        move_to(sets)
        model = started(assert_cache_hit=True)
        assert compiled_only(model, cache_hits=1) and ("zmm" in disassembled(model, tmp_path)) == (register == "zmm")
    move_to(V3 - {"fma"})
    with pytest.raises(MagiError, match="CPU features: it needs .*fma, which this CPU"):
        started(assert_cache_hit=True)
    main(["cache", "show", "Stack"])
    assert re.findall(r"x86-64-\w+", capsys.readouterr().out) == ["x86-64-v3", "x86-64-v4"]


@pytest.mark.slow
@pytest.mark.skipif("avx512bf16" not in cpu.features(), reason="needs AVX512-BF16")
def test_an_extension_is_needed_only_by_code_that_uses_it(inductor, move_to, tmp_path):
    require_programs("objdump")
    assert needs(model := started(torch.bfloat16)) == V4 | {"avx512bf16"}
    assert "vdpbf16ps" in disassembled(model, tmp_path)
    move_to(V4)
    assert needs(model := started(torch.bfloat16)) == V4 and "vdpbf16ps" not in disassembled(model, tmp_path)


def test_the_record_of_a_graph_break_serves_any_cpu(move_to):
    def noisy(x):
        print(end="")
        return x.sin()

    for sets, traces in [(V3, 1), (V4 | {"avx512bf16"}, 0)]:
        move_to(sets)
        function = magi_compile(noisy, config_patch=settings(fullgraph=False, assert_cache_hit=not traces))
        close(function(X), X.sin())
        compiled_only(function, traces=traces)


def test_how_a_target_is_written(move_to):
    assert {CompileConfig(cpu_target=each).cpu_target for each in ("x86_64_v3", " X86-64-V3", "x86-64 v3")} == {
        "x86-64-v3"
    }
    with pytest.raises(MagiError, match="cpu_target cannot be 'avx2'.*AVX2 is in v3"):
        CompileConfig(cpu_target="avx2")
    move_to(V3)
    with pytest.raises(MagiError, match="this CPU cannot run such code.*at most 'x86-64-v3'"):
        started(cpu_target="x86-64-v4")
