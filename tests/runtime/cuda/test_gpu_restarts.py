"""Programs for a CUDA device that another process compiled."""

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, gradients, is_hit, settings

from magi_compiler import explain, magi_compile, wait_for_compiles
from magi_compiler.backends.inductor.load import torch_loader

pytestmark = pytest.mark.gpu

LIBRARY_MODELS = """
    import diffusers, transformers
    sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1, vocab_size=50)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, eos_token_id=None, **sizes))
    dit = diffusers.DiTTransformer2DModel(2, 16, in_channels=4, num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    llama, dit, prompt = llama.cuda().eval(), dit.cuda().eval(), torch.randint(50, (1, 6), device="cuda")
    images, steps = torch.randn(2, 4, 8, 8, device="cuda"), torch.arange(2, device="cuda")

    @torch.no_grad()
    def results():
        options = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
        return [*llama.generate(prompt, **options).logits, dit(images, steps, steps).sample]

    expected = results()
    magi_compile(llama), magi_compile(dit)
    torch.testing.assert_close(results(), expected, rtol=1e-3, atol=1e-3)
    emit(llama, other=explain(dit).to_dict())
"""


def test_inference_and_training_restart_with_no_compiler_and_no_tuning(project):
    project.write(
        "main.py",
        """
        from magi_compiler.backends.inductor.load.triton_site import TritonSite

        tunings, fastest = [], TritonSite._fastest
        TritonSite._fastest = lambda *args: tunings.append(1) or fastest(*args)
        layers = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
        model, x = nn.Sequential(*layers).cuda(), torch.randn(32, 64, device="cuda")

        def results():
            with torch.no_grad():
                inferred = model(x)
            return [inferred, *torch.autograd.grad(model(x).square().sum(), list(model.parameters()))]

        def many(x):  # Inductor names a kernel after its ops
            F = torch.nn.functional
            y = F.hardsigmoid(F.hardswish(x).reciprocal().clamp_min(-2).clamp_max(2))
            y = torch.where(torch.logical_and(y > 0.3, torch.logical_not(y > 0.7)), y.maximum(x), y.minimum(x))
            y = F.leaky_relu(F.hardtanh(y).masked_fill(x > 1, 2.0).sigmoid())
            return F.threshold(y * torch.ones_like(y) + torch.zeros_like(y), 0.5, 0.0)

        expected = results()
        magi_compile(model)
        torch.testing.assert_close(results(), expected, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close((fused := magi_compile(many))(x[0]), many(x[0]))
        heavy = [name for name in ("torch._dynamo", "torch._inductor.compile_fx") if name in sys.modules]
        emit(model, tunings=len(tunings), heavy=heavy, fused=explain(fused).to_dict())
        """,
    )
    cold = project.run(MAGI_COMPILE_BACKEND="inductor")
    warm = project.run(MAGI_COMPILE_BACKEND="inductor", SEED=1, PATH="", CC="none", CXX="none")
    assert cold["tunings"] > 0 and cold["notes"] == []
    assert is_hit(warm["fused"])
    assert is_hit(warm) and (warm["tunings"], warm["heavy"], warm["stderr"]) == (0, [], "")


@pytest.mark.slow
def test_a_transformers_and_a_diffusers_model(project):
    pytest.importorskip("diffusers")
    project.write("main.py", LIBRARY_MODELS)
    cold, warm = (project.run(MAGI_COMPILE_BACKEND="inductor", SEED=seed) for seed in (0, 1))
    assert (cold["traces"], cold["other"]["traces"], cold["notes"], cold["other"]["notes"]) == (2, 1, [], [])
    assert is_hit(warm) and is_hit(warm["other"])
    pieces = [piece for each in (warm, warm["other"]) for variant in each["variants"] for piece in variant["pieces"]]
    assert {piece["form"] for piece in pieces} == {"Python"}
    steps = {step for piece in pieces for step in piece["python_steps"]}
    assert [step for step in steps if not step.startswith(("extern_kernels.", "torch.ops.aten."))] == []


def test_loading_a_piece_leaves_other_triton_kernels_alone(project):
    project.write(
        "main.py",
        """
        import triton, triton.language as tl

        @triton.jit
        def add_one(x, out, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)

        @triton.jit
        def times_ten(x, out, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) * 10)

        def adding(x):
            add_one[(1,)](x * 1, out := torch.empty_like(x), BLOCK=4)
            return out + 0

        def multiplying(x):
            times_ten[(1,)](x * 1, out := torch.empty_like(x), BLOCK=4)
            return out + 0

        def through_torchs_loader(config):
            config.inductor_options = {"use_static_cuda_launcher": False}

        x, is_second = torch.full((4,), 2.0, device="cuda"), "SECOND" in os.environ
        own = torch.compile(multiplying, backend="eager") if is_second else magi_compile(adding)
        own(x)
        bundled = magi_compile(lambda x: x.sin() * 2, model_tag="bundled", config_patch=through_torchs_loader)
        same(bundled(x), x.sin() * 2)
        same(own(x), x * 10 if is_second else x + 1)
        same((direct := magi_compile(adding))(x), x + 1)
        emit(bundled, direct=explain(direct).to_dict())
        """,
    )
    project.run(MAGI_COMPILE_BACKEND="inductor")
    second = project.run(MAGI_COMPILE_BACKEND="inductor", SECOND=1)
    assert is_hit(second) and is_hit(second["direct"]) and "cubin" not in second["stderr"]


USERS_KERNELS = """
    import triton, triton.language as tl

    def tuned(**options):
        return triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"], **options)

    @tuned(reset_to_zero=["out"])
    @triton.jit
    def total(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out + at % 4, tl.load(x + at, at < n), at < n)

    @tuned(restore_value=["x"])
    @triton.jit
    def doubled(x, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)

    @triton.jit
    def neighbours(x, out):
        tl.store(out + tl.arange(0, 4), tl.load(x + 2 * tl.arange(0, 4) + 1))

    def sums(x, misaligned):
        neighbours[(1,)](misaligned, between := torch.empty(4, device=x.device))
        grid = lambda meta: (triton.cdiv(64, meta["BLOCK"]),)
        doubled[grid](y := x + 1, 64)
        total[grid](y, out := torch.zeros(4, device=x.device), 64)
        return out + between
"""


def test_a_users_autotuned_kernels_write_once_and_restart_lightly_with_compile_workers_up(project):
    project.write(
        "main.py",
        USERS_KERNELS
        + """
    if os.environ["TORCHINDUCTOR_COMPILE_THREADS"] != "1":
        from torch._inductor.async_compile import AsyncCompile

        AsyncCompile.use_process_pool(), AsyncCompile.wait_pool_ready()
        assert AsyncCompile.use_process_pool()
    compiled, x = magi_compile(sums), torch.ones(64, device="cuda")
    found = [compiled(x, torch.arange(12.0, device="cuda")[1::2]).tolist() for _ in range(2)]
    emit(compiled, found=found, heavy="torch._inductor.compile_fx" in sys.modules)
    """,
    )
    cold, warm = (project.run(MAGI_COMPILE_BACKEND="inductor", TORCHINDUCTOR_COMPILE_THREADS=each) for each in (2, 1))
    assert cold["found"] == warm["found"] == [[66, 68, 70, 72]] * 2 and is_hit(warm) and not warm["heavy"]


@pytest.mark.parametrize("is_asked_for", [False, True])
@torch.no_grad()
def test_coordinate_descent_that_torchao_turns_on_leaves_plain_pieces_alone(inductor, monkeypatch, is_asked_for):
    from torch._inductor import config

    bundles, load = [], torch_loader.load
    monkeypatch.setattr(torch_loader, "load", lambda *args: bundles.append(1) or load(*args))
    patch = settings(enable_inductor_coordinate_descent_tuning=is_asked_for)
    function, x = magi_compile(lambda x: x.sin() + 1, config_patch=patch), torch.randn(4, device="cuda")
    with config.patch(coordinate_descent_tuning=True):  # as `quantize_` does, for the rest of the process
        close(function(x), x.sin() + 1)
    assert len(bundles) == is_asked_for and compiled_only(function)


@pytest.mark.slow
def test_compiling_in_the_background_after_fp32_precision_is_set(project):
    project.write(
        "main.py",
        """
        from magi_compiler import wait_for_compiles

        torch.backends.fp32_precision = "tf32"  # as transformers' Trainer does
        torch.backends.cudnn.rnn.fp32_precision, torch.backends.cudnn.deterministic = "ieee", True
        model = magi_compile(nn.Linear(4, 4).cuda())
        for _ in range(2):
            model(torch.ones(2, 4, device="cuda"))
            assert wait_for_compiles(200)
        emit(model)
        """,
    )
    found = project.run(MAGI_COMPILE_COMPILE_ON_MISS="background")
    assert (found["background_compiles"], found["cache_hits"], found["eager_calls"], found["notes"]) == (1, 1, 1, [])


@pytest.mark.slow
def test_compiling_in_the_background(inductor):
    model, eager = compiled_and_eager(Stack(boundary=True).cuda(), config_patch=settings(compile_on_miss="background"))
    x = torch.randn(4, 8, device="cuda")
    for _ in range(2):
        close(gradients(model, x), gradients(eager, x))
        assert wait_for_compiles(200)
    report = explain(model)
    assert (report.traces, report.background_compiles, report.cache_hits, report.eager_calls) == (0, 1, 1, 1)
