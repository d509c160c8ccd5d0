"""ONNX Runtime and OpenVINO as peers. Both are optional, and run on the CPU with torch's number of threads.

For a workload in bfloat16, OpenVINO gets the same weights as float32, and is told to compute in bfloat16.

A model can reach each of them by several routes. Every route is tried, and the one that runs fastest is used.
They compute all the outputs that the model returns, and have the same dynamic dims as the compilers.
"""

import copy
import functools
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from common import describe
from decoding import Decoding, GreedyLoop, Step, blank_cache, cache_tensors
from torch import Tensor
from turns import median_seconds

from magi_compiler.demo.workloads import Workload

Session = Callable[[Sequence[numpy.ndarray]], Sequence[numpy.ndarray]]

# Both send usage data by default. OpenVINO does without it when that package cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if importlib.util.find_spec("openvino_telemetry"):
    sys.modules["openvino_telemetry"] = None


class AllOutputs(torch.nn.Module):
    """The model with positional inputs and a flat tuple of outputs, the KV cache included."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.names = workload.model, list(workload.inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        parts = [output] if isinstance(output, Tensor) else output.values()
        return tuple(each for part in parts for each in ([part] if isinstance(part, Tensor) else cache_tensors(part)))


def exportable(workload: Workload) -> tuple[torch.nn.Module, tuple[Tensor, ...], list[int | None]]:
    """A module, its inputs, and each input's dynamic dim. A size of 1 is static, since the compilers specialise it."""
    if isinstance(workload, Decoding):
        prompt = workload.inputs["input_ids"][:, :32].contiguous()
        cache = blank_cache(workload.model.config, 5, len(prompt))
        return Step(workload.model).eval(), (prompt, *cache), [1] + [2] * len(cache)
    dims = {name: dim for name, dim in workload.dynamic.items() if workload.inputs[name].shape[dim] > 1}
    return AllOutputs(workload).eval(), tuple(workload.inputs.values()), [dims.get(name) for name in workload.inputs]


def exported(workload: Workload) -> Any:
    module, inputs, dims = exportable(workload)
    shapes = torch.export.ShapesCollection()
    for tensor, dim in zip(inputs, dims, strict=True):
        shapes[tensor] = {} if dim is None else {dim: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, inputs, dynamic_shapes=shapes.dynamic_shapes(module, inputs))


def export_onnx(workload: Workload, file: Path) -> None:
    """By `torch.export`, or by tracing for a model that it refuses."""
    try:
        program = exported(workload)
    except RuntimeError:
        module, inputs, dims = exportable(workload)
        names = [f"input{index}" for index in range(len(inputs))]
        axes = {name: {dim: f"{name}_size"} for name, dim in zip(names, dims, strict=True) if dim is not None}
        torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
    else:
        torch.onnx.export(program, f=file, external_data=True, verbose=False)


def export_fused_onnx(workload: Workload, file: Path) -> None:
    """The plain export, rewritten to use ONNX Runtime's own ops for attention, norms and rotary embeddings."""
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model, _ = optimize_for_ort(onnx_ir.load(converted(workload, file.parent.parent, "onnx")))
    onnx_ir.save(model, file, external_data=f"{file.name}.data")


def export_openvino(workload: Workload, file: Path) -> None:
    """OpenVINO's own converter, which keeps attention as one op."""
    import openvino

    module, inputs, dims = exportable(workload)
    shapes = [
        [-1 if index == dim else size for index, size in enumerate(tensor.shape)]
        for tensor, dim in zip(inputs, dims, strict=True)
    ]
    traced = torch.jit.trace(module, inputs, check_trace=False)
    model = openvino.convert_model(traced, example_input=inputs, input=[openvino.PartialShape(each) for each in shapes])
    if isinstance(workload, Decoding):
        _keep_cache_inside(model)
    openvino.save_model(model, file, compress_to_fp16=False)


def _keep_cache_inside(model: Any) -> None:
    """Turns the KV cache into the model's state, which is how OpenVINO serves language models.

    Its attention for decoding then appends in place. It is used only on a cache that is gathered by an index of beams.
    """
    from openvino import opset13
    from openvino._offline_transformations import apply_make_stateful_transformation

    cache = list(zip(model.get_parameters()[1:], model.get_results()[1:], strict=True))
    beams = opset13.parameter([-1], numpy.int32, name="beam_idx")
    model.add_parameters([beams])
    for past, _ in cache:
        readers = past.output(0).get_target_inputs()
        gathered = opset13.gather(past, beams, opset13.constant(0))
        for reader in readers:
            reader.replace_source_output(gathered.output(0))
    apply_make_stateful_transformation(model, cache)
    model.validate_nodes_and_infer_types()


ROUTES = {
    "onnx": (export_onnx, "model.onnx"),
    "fused-onnx": (export_fused_onnx, "model.onnx"),
    "openvino-ir": (export_openvino, "model.xml"),
}


def _dtype_of(workload: Workload) -> torch.dtype:
    return next(workload.model.parameters()).dtype


def _as_array(tensor: Tensor) -> numpy.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def converted(workload: Workload, folder: Path, route: str) -> Path:
    """The model's file for a route. It is made if it is not in `folder`, where it appears whole or not at all."""
    export, name = ROUTES[route]
    if not (folder / route).exists():
        if _dtype_of(workload) != torch.float32:
            workload = copy.deepcopy(workload).to("cpu", torch.float32)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            export(workload, Path(partial, name))
            Path(partial).rename(folder / route)
    return folder / route / name


def onnxruntime_session(file: Path) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def openvino_session(file: Path, precision: str = "f32") -> Session:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()

    def infer(inputs: Sequence[numpy.ndarray]) -> Sequence[numpy.ndarray]:
        return request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple()

    def infer_with_state(inputs: Sequence[numpy.ndarray]) -> Sequence[numpy.ndarray]:
        """The model returns no cache. So it is handed one, the empty one, only when a new text starts."""
        tokens, *cache = inputs
        if cache:
            request.reset_state()
        return infer([tokens, numpy.arange(len(tokens), dtype=numpy.int32)])

    return infer_with_state if request.query_state() else infer


@dataclass
class Runtime:
    name: str
    packages: tuple[str, ...]
    routes: tuple[str, ...]
    session: Callable[[Path], Session]
    bfloat16_session: Callable[[Path], Session] | None = None

    def _session_for(self, workload: Workload) -> Callable[[Path], Session] | None:
        return {torch.float32: self.session, torch.bfloat16: self.bfloat16_session}.get(_dtype_of(workload))

    def applies_to(self, workload: Workload) -> bool:
        if not isinstance(workload.model, torch.nn.Module) or not all(map(importlib.util.find_spec, self.packages)):
            return False
        return all(weight.is_cpu for weight in workload.model.parameters()) and self._session_for(workload) is not None

    def model(self, workload: Workload, folder: Path, route: str) -> Any:
        """What stands in for the workload's model."""
        session = self._session_for(workload)(converted(workload, folder, route))
        if isinstance(workload, Decoding):
            return GreedyLoop(session, workload.model)
        return lambda **inputs: torch.from_numpy(session(list(map(_as_array, inputs.values())))[0])

    def fastest(self, workload: Workload, folder: Path, check: Callable[[Tensor], float]) -> tuple[Any, dict[str, Any]]:
        """The model by its fastest route, and each route's seconds or failure. The race is run once for a folder."""
        record, models = folder / f"{self.name}.json", {}
        routes = json.loads(record.read_text()) if record.exists() else {}
        if not routes:
            for route in self.routes:
                try:
                    model = self.model(workload, folder, route)
                    check(workload.run(model))
                    models[route] = model
                except Exception as error:
                    routes[route] = describe(error)
            if not models:
                raise RuntimeError(f"No route works: {routes}")
            calls = {route: functools.partial(workload.run, model) for route, model in models.items()}
            routes |= median_seconds(calls, turns=3, seconds=2)
            record.write_text(json.dumps(routes))
        best = min((route for route in routes if isinstance(routes[route], float)), key=routes.get)
        return models.get(best) or self.model(workload, folder, best), routes


RUNTIMES = {
    "onnxruntime": Runtime("onnxruntime", ("onnxruntime", "onnxscript"), ("onnx", "fused-onnx"), onnxruntime_session),
    "openvino": Runtime(
        "openvino",
        ("openvino",),
        ("onnx", "openvino-ir"),
        openvino_session,
        functools.partial(openvino_session, precision="bf16"),
    ),
}
