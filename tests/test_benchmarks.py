"""The benchmarks' own arithmetic and checks. `test_install.py` runs their commands."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

from magi_compiler.demo import workloads

sys.path.append(str(ROOT / "benchmarks"))
decoding, gpu_profile, measure, reference, runtimes, summary = map(
    importlib.import_module, ["decoding", "gpu_profile", "measure", "reference", "runtimes", "summary"]
)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def small_dit():
    return workloads.diffusion_transformer(depth=1, width=32, heads=2, tokens=4)


def small_decoder():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)
    return decoding.Decoding(transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.arange(3, 9)[None]}, {})


def test_the_summary_compares_with_the_fastest_peer_of_each_kind():
    def rows(**times):
        return {system: {"steady_ms": ms} for system, ms in times.items()}

    results = {
        "one": rows(magi=10, openvino=20, onnxruntime=30, eager=40, compile=15, limit=1),
        "two": rows(magi=10, onnxruntime=80, eager=9) | {"openvino": {"failure": "no such op"}},
    }
    lines = [" ".join(line.split()) for line in summary.summary([results], "a CPU").splitlines()]
    assert "| one | 2.00 (openvino) | 1.50 (compile) |" in lines
    assert "| two | 8.00 (onnxruntime) | 0.90 (eager) |" in lines
    assert "| geometric mean of 2 | 4.00 | |" in lines
    assert "a CPU" in lines[0] and lines[-1] == "openvino failed on two: no such op"


def test_the_summary_of_several_runs_gives_the_median_and_the_spread():
    def run(ours, peer):
        return {
            "a": {
                "magi": {"steady_ms": ours, "cold_s": 2.0},
                "openvino": {"steady_ms": peer},
                "compile": {"cold_s": peer},
            }
        }

    runs = [run(1.0, 4.0), run(4.0, 8.0), run(2.0, 2.0)]
    lines = [" ".join(line.split()) for line in summary.summary(runs, "a CPU").splitlines()]
    assert "| a | 2.00 (1.00 to 4.00, openvino) | 2.00 (1.00 to 4.00, compile) |" in lines
    assert "| geometric mean of 1 | 2.00 (1.00 to 4.00) | |" in lines
    assert summary.medians(runs)["a"]["magi"] == {"steady_ms": 2.0, "cold_s": 2.0}


def test_a_peer_that_fails_or_is_wrong_is_recorded_and_the_others_are_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "load", lambda name: small_dit())
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr("turns.MOST_TURNS", 2)
    monkeypatch.setitem(measure.SYSTEMS, "broken", lambda workload: 1 / 0)
    monkeypatch.setitem(measure.SYSTEMS, "wrong", lambda workload: lambda **inputs: 1.01 * workload.model(**inputs))
    rows = measure.steady("small", str(tmp_path), "2", "broken", "wrong", "eager")
    assert rows["broken"] == {"failure": "ZeroDivisionError: division by zero"}
    assert "off by 1.0e-02" in rows["wrong"]["failure"]
    assert len(rows["eager"]["turns_s"]) == 2 and rows["limit"]["share_of_limit"] == 1


def test_flops_count_products_and_attention():
    batch, tokens, width = 2, 4, 32
    products = (12 + 1) * width**2 * batch * tokens + 6 * width**2 * batch  # a block, the head, and the modulation
    assert reference.reference_for(small_dit()).flops == 2 * (products + 2 * batch * tokens**2 * width)


def test_the_loop_for_exported_models_gives_the_tokens_of_generate():
    workload = small_decoder()
    step = decoding.Step(workload.model)
    loop = decoding.GreedyLoop(lambda inputs: [x.numpy() for x in step(*map(torch.from_numpy, inputs))], workload.model)
    assert torch.equal(workload.run(loop), workload.run())
    assert [len(clock) for clock in workload.clocks] == [1 + decoding.NEW_TOKENS] * 2


def test_the_limit_of_a_step_counts_what_it_reads():
    workload = small_decoder()
    tokens, weights, cached = importlib.import_module("generation").run_eagerly(workload)
    assert torch.equal(tokens, workload.run())
    unread = workload.model.get_input_embeddings().weight
    assert set(weights) == set(workload.model.parameters()) - {unread}
    assert [each.size(2) for each in cached] == [6 + decoding.NEW_TOKENS // 2] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_tokens_than_the_model_would_choose_are_refused(dtype):
    workload = small_decoder().to("cpu", dtype)
    check, tokens = reference.reference_for(workload).check, workload.run()
    check(tokens)
    tokens[0, -1] = workload.model(tokens[:, :-1]).logits[0, -1].argmin()
    with pytest.raises(reference.WrongAnswer):
        check(tokens)


def test_a_runtime_takes_its_fastest_correct_route_and_remembers_it(monkeypatch, tmp_path):
    workload = small_dit()
    answer = workload.run().numpy()
    routes = {"slow": answer, "quick": answer, "wrong": -answer}
    monkeypatch.setattr(runtimes, "ROUTES", dict.fromkeys(routes, (lambda _, file: file.touch(), "model")))
    monkeypatch.setattr(runtimes, "median_seconds", lambda calls, **_: {name: 1 / len(name) for name in calls})
    opened = []

    def session(file):
        opened.append(file.parent.name)
        return lambda inputs: [routes[file.parent.name]]

    runtime = runtimes.Runtime("peer", (), tuple(routes), session)
    for _ in range(2):
        _, found = runtime.fastest(workload, tmp_path, reference.reference_for(workload).check)
        assert found["wrong"].startswith("WrongAnswer")
    assert opened == ["slow", "quick", "wrong", "quick"]


def test_the_runtimes_get_the_dynamic_dims_that_the_compilers_keep():
    workload = small_dit()
    assert runtimes.exportable(workload)[2] == [1, None]
    workload.inputs = workload.model.example(2, 1)
    assert runtimes.exportable(workload)[2] == [None, None]


def test_telemetry_is_off_and_a_start_is_timed_before_any_compiler_is_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").touch()
    code = """import measure, os, sys
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert not {"torch._dynamo", "triton", "magi_compiler.api", "onnxruntime", "openvino"} & set(sys.modules)
import openvino_telemetry"""
    path = os.pathsep.join(map(str, [ROOT, ROOT / "benchmarks", tmp_path]))
    environment = {**os.environ, "PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "0"}
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "import of openvino_telemetry halted" in child.stderr


def test_a_gpu_profile_counts_overlapping_work_once_and_finds_the_attention_kernel():
    flash, fused = "pytorch_flash::flash_fwd_kernel<Traits>", "triton_poi_fused__scaled_dot_product_flash_attention_0"
    work = [("kernel", flash, 1000, 300), ("gpu_memcpy", "Memcpy HtoD", 1100, 100), ("kernel", flash, 1500, 100)]
    work += [("kernel", fused, 1550, 150), ("cuda_runtime", "cudaLaunchKernel", 0, 5000)]
    events = [dict(zip(("cat", "name", "ts", "dur"), each, strict=True)) for each in work] + [{"ph": "M"}]
    row = gpu_profile.summary(events, call_ms=2.0)
    assert (row["idle_percent"], row["launches"], row["attention"]) == (75, 4, [flash])
    assert row["kernels"] == [[flash, 0.4, 2], [fused, 0.15, 1], ["Memcpy HtoD", 0.1, 1]]
    assert gpu_profile.text(row).splitlines()[-1] == f"  attention: {flash}"


def test_the_gpu_script_names_its_parts_when_given_another(tmp_path):
    done = subprocess.run([ROOT / ".ci" / "gpu", tmp_path, "dit"], capture_output=True, text=True)
    parts = done.stderr.partition("These are the parts: ")[2].split()
    assert done.returncode == 1 and set(parts) > {"tests", *importlib.import_module("gpu_workloads").WORKLOADS}
