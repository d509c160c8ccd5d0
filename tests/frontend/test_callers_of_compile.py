"""Libraries that call `torch.compile` themselves, unedited and under `magi-compiler run`."""

import json
import os
import platform
import subprocess
import sys
import textwrap

import pytest
from support import torchrun

from magi_compiler.cli import main

# Each caller returns its results, eagerly or not. Only the last lines, which report, know of magi_compiler.
CALLERS = """
    import json, os, sys, tempfile
    import accelerate, diffusers, torch, transformers
    from torch import nn

    RANK = int(os.environ.get("RANK", 0))

    def llama():
        sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)
        return transformers.LlamaForCausalLM(config)

    def forget_accelerate():
        accelerate.state.AcceleratorState._reset_state()
        for name in [name for name in os.environ if name.startswith("ACCELERATE_DYNAMO")]:
            del os.environ[name]

    def trainer(is_compiled):
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (12, 7))]
        arguments = transformers.TrainingArguments(
            tempfile.mkdtemp(), torch_compile=is_compiled, use_cpu=True, max_steps=3, per_device_train_batch_size=2,
            optim="sgd", learning_rate=0.1, report_to=[], save_strategy="no", disable_tqdm=True,
        )
        transformers.Trainer(model := llama(), arguments, train_dataset=rows).train()
        return list(model.parameters())

    def accelerated(is_compiled, **more):
        plugin = accelerate.utils.TorchDynamoPlugin("inductor" if is_compiled else "no", **more)
        accelerator = accelerate.Accelerator(cpu=True, dynamo_plugin=plugin)
        layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))
        model = accelerator.prepare(original := Tower(layers))
        for rows in (4, 5):
            accelerator.backward(model(torch.randn(rows, 8) + RANK).square().sum())
        assert type(accelerator.unwrap_model(model, keep_torch_compile=False)) is Tower
        return [each.grad for each in original.parameters()]

    def accelerated_by_region(is_compiled):
        return accelerated(is_compiled, use_regional_compilation=True)

    class Tower(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x)
            return x

    @torch.no_grad()
    def in_place(is_compiled):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        if is_compiled:
            model.compile(mode="reduce-overhead")
        return [model(torch.randn(rows, 8)) for rows in (2, 3, 4)]

    @torch.no_grad()
    def repeated_blocks(is_compiled):
        sizes = dict(num_attention_heads=2, attention_head_dim=12, text_dim=8, freq_dim=8, ffn_dim=8)
        model = diffusers.WanTransformer3DModel(num_layers=3, **sizes).eval()
        if is_compiled:
            model.compile_repeated_blocks(fullgraph=True)
        return model(torch.randn(1, 16, 2, 4, 4), torch.ones(1), torch.randn(1, 3, 8)).sample

    def static_cache(is_compiled):
        config = transformers.CompileConfig()
        config._compile_all_devices = True  # it compiles only on a GPU otherwise
        choice = {"compile_config": config} if is_compiled else {}
        options = dict(min_new_tokens=5, max_new_tokens=5, do_sample=False, cache_implementation="static")
        return llama().eval().generate(torch.arange(3, 9)[None], **options, **choice)

    from magi_compiler import explain

    def totals():
        return {name: getattr(explain().totals, name) for name in ("traces", "compiled_calls", "eager_calls")}

    found = {}
    for caller in map(globals().get, sys.argv[1:]):
        results, before = [], totals()
        for is_compiled in (False, True):
            forget_accelerate(), torch.manual_seed(0)
            results.append(caller(is_compiled))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        found[caller.__name__] = {name: count - before[name] for name, count in totals().items()}
    reports = explain().values()
    assert not any(report.breaks or report.notes for report in reports), "\\n".join(map(str, reports))
    os.write(1, f"\\nFOUND {json.dumps(found)}\\n".encode())
    if torch.distributed.is_initialized():
        torch.distributed.barrier(), torch.distributed.destroy_process_group()
"""
BACKEND = os.environ.get("CALLERS_BACKEND", "eager")  # Inductor takes a few minutes more
CALLS = {
    "trainer": 3,
    "accelerated": 2,
    "accelerated_by_region": 6,
    "in_place": 3,
    "repeated_blocks": 3,
    "static_cache": 4,
}


def run(*words, code=0, **variables):
    command = [sys.executable, "-m", "magi_compiler", "run", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables})
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_caller_matches_eager_and_restarts_with_no_trace(ranks, tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("diffusers")
    (script := tmp_path / "callers.py").write_text(textwrap.dedent(CALLERS))
    for is_restart in (False, True):
        variables = {"MAGI_COMPILE_ASSERT_CACHE_HIT": str(is_restart), "MAGI_COMPILE_BACKEND": BACKEND}
        if ranks == 1:
            output = run(script, *CALLS, **variables)
        else:
            output = torchrun("-m", "magi_compiler", "run", script, *CALLS, **variables)
        results = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("FOUND ")]
        assert len(results) == ranks
        for found in results:
            assert {name: counts["compiled_calls"] for name, counts in found.items()} == CALLS
            assert all(bool(each["traces"]) != is_restart and not each["eager_calls"] for each in found.values()), found


def test_run_covers_child_processes_and_restarts_without_dynamo(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN_SITE'] = 'ran'")
    (tmp_path / "child.py").write_text(
        textwrap.dedent(
            """
            import sys, torch
            model = torch.nn.Linear(4, 4).requires_grad_(False)
            torch.testing.assert_close(torch.compile(model)(x := torch.ones(2, 4)), model(x))
            from magi_compiler import explain
            print(explain().totals.traces, explain().totals.compiled_calls, "torch._dynamo" in sys.modules)
            """
        )
    )
    (tmp_path / "parent.py").write_text(
        textwrap.dedent(
            """
            import os, subprocess, sys
            assert "torch" not in sys.modules and sys.argv[1:] == ["--help", "-m", "--"] and os.environ["OWN_SITE"]
            for _ in range(2):
                subprocess.run([sys.executable, "-m", "child"], check=True)
            sys.exit(7)
            """
        )
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    output = run(tmp_path / "parent.py", "--help", "-m", "--", code=7, PYTHONPATH=path)
    assert output.splitlines() == ["1 1 True", "0 1 False"]


def test_run_takes_a_module_or_a_program(capsys):
    assert run("-m", "platform").strip() == platform.platform()
    assert run("sh", "-c", "echo $PYTHONPATH").strip().split(os.pathsep)[0].endswith("site")
    assert main(["run", "missing.py"]) == 1 and "no script or program 'missing.py'" in capsys.readouterr().err
