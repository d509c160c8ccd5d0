"""Where a call's time goes on a GPU, from torch's profiler."""

import collections
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")  # categories of a Chrome trace
# Inductor names its pointwise kernels and reductions after their neighbours too, such as the attention that they feed.
_ATTENTION = re.compile(r"^(?!triton_(poi|red|per)).*(flash|fmha|sdpa|attention|attn)", re.IGNORECASE)
_KERNELS_KEPT, _KERNELS_SHOWN, _NAME_LENGTH = 30, 10, 110

Event = dict[str, Any]


def events_of(call: Callable[[], Any]) -> list[Event]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
        return json.loads(file.read_text())["traceEvents"]


def summary(events: list[Event], call_ms: float) -> dict[str, Any]:
    """`call_ms` is measured without the profiler, which slows the host and would make the GPU look idler."""
    work = sorted((each for each in events if each.get("cat") in _ON_THE_GPU), key=lambda each: each["ts"])
    if not work:
        return {"profile": "The profiler saw no work on the GPU."}
    busy_us, reached = 0.0, work[0]["ts"]
    spent, launches = collections.Counter[str](), collections.Counter[str]()
    for each in work:
        end = max(reached, each["ts"] + each["dur"])  # streams overlap
        busy_us, reached = busy_us + end - max(reached, each["ts"]), end
        spent[each["name"]] += each["dur"]
        launches[each["name"]] += 1
    return {
        "idle_percent": max(0.0, 100 * (1 - busy_us / 1e3 / call_ms)),
        "launches": float(len(work)),
        "kernels": [[name[:_NAME_LENGTH], us / 1e3, launches[name]] for name, us in spent.most_common(_KERNELS_KEPT)],
        "attention": [name[:_NAME_LENGTH] for name, _ in spent.most_common() if _ATTENTION.match(name)],
    }


def text(row: dict[str, Any]) -> str:
    """The lines for a row that has a `summary` in it."""
    kernels = [f"  {ms:9.3f} ms {count:6d} x  {name}" for name, ms, count in row["kernels"][:_KERNELS_SHOWN]]
    return "\n".join([*kernels, f"  attention: {'; '.join(row['attention']) or 'no fused kernel'}"])
