"""Draw a chart of the docs: python benchmarks/charts.py {headline,training,offload} JSON... PNG

Of several runs, it shows the medians.
"""

import json
import sys
from pathlib import Path
from typing import Any

from common import Results
from matplotlib import pyplot
from summary import medians

OURS, PEER, OTHER = "#1f6fc5", "#e0872a", "#999999"


def headline(results: Results) -> Any:
    names = {"eager": "eager", "compile": "torch.compile", "magi": "magi_compile"}
    columns = {"cold_s": "cold start, s", "warm_s": "warm start, s", "steady_ms": "each call, ms"}
    figure, panels = pyplot.subplots(2, 3, figsize=(10, 3), sharey=True, layout="constrained")
    for row, (workload, title) in zip(panels, (("dit", "DiT"), ("smol", "SmolLM2")), strict=True):
        for panel, (column, label) in zip(row, columns.items(), strict=True):
            values = [results[workload][system][column] for system in names]
            bars = panel.barh(list(names.values()), values, color=[OTHER, PEER, OURS])
            panel.bar_label(
                bars,
                [
                    f"{value:.0f}" if value >= 20 else f"{value:.2g}" if value < 10 else f"{value:.1f}"
                    for value in values
                ],
                padding=3,
            )
            panel.set(title=f"{title}: {label}", xlim=(0, 1.18 * max(values)), xticks=[], ylim=(2.6, -0.6))
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def training(results: Results) -> Any:
    figure, panel = pyplot.subplots(figsize=(7.5, 4.2), layout="constrained")
    for label, prefixes, style in (
        ("eager", ["eager"], {"color": OTHER, "marker": "s"}),
        (
            "torch.compile: default, then activation_memory_budget",
            ["compile", "compile, budget"],
            {"color": PEER, "marker": "o"},
        ),
        (
            "torch.compile, each block checkpointed",
            ["compile, checkpointed blocks"],
            {"color": "#a03030", "marker": "D"},
        ),
        ("magi_compile: default, then HANDCRAFT", ["magi", "magi, budget"], {"color": OURS, "marker": "o"}),
    ):
        rows = [row for system, row in results["dit"].items() if system.rstrip(" .0123456789") in prefixes]
        panel.plot(*zip(*sorted((row["kept_mb"], row["step_ms"]) for row in rows), strict=True), label=label, **style)
    panel.set(xlabel="kept for backward, MiB", ylabel="step, ms", xlim=0, ylim=0)
    panel.legend(loc="lower right")
    panel.grid(alpha=0.3)
    return figure


def offload(results: Results) -> Any:
    policies = results["3072-tokens"]
    figure, panels = pyplot.subplots(len(policies) + 1, figsize=(10, 5.5), sharex=True, layout="constrained")
    figure.suptitle("Simulated: one step of a 14B model on 3,072 tokens")
    for panel, (policy, row) in zip(panels, policies.items(), strict=False):
        for height, (stream, colour) in enumerate((("copy", PEER), ("compute", OURS))):
            spans = [(start, end - start) for name, start, end in row["intervals"] if name == stream]
            panel.broken_barh(spans, (height - 0.4, 0.8), color=colour, linewidth=0)
        panel.set_yticks([0, 1], ["copy", "compute"])
        panel.set_title(policy, loc="left", fontsize=10)
        panels[-1].step(*zip(*row["memory"], strict=True), where="post", label=policy, linewidth=1)
    panels[-1].set(xlabel="seconds", ylabel="weights, GB", ylim=(0, 24))
    panels[-1].legend(loc="center right", fontsize=8)
    return figure


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("headline", "training", "offload"):
        sys.exit(__doc__)
    runs = [json.loads(Path(name).read_text())["results"] for name in sys.argv[2:-1]]
    globals()[sys.argv[1]](medians(runs) if len(runs) > 1 else runs[0]).savefig(sys.argv[-1], dpi=100)
