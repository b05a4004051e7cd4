"""Draws the results of latency.py as a bar chart, each panel's bars relative to its slowest."""

import math
from pathlib import Path

import matplotlib.pyplot as plt

from rig import comparison
from rig.records import Rows

#: By workload and the label of its call.
PANELS = {
    ("resnet50-b1", "b1"): "ResNet-50, batch 1",
    ("bert-b1", "1x128"): "BERT-base, 1x128",
    ("llama", "1x16"): "Llama 135M, 1x16",
    ("resnet50-b32", "b32"): "ResNet-50, batch 32",
    ("bert-b32", "32x128"): "BERT-base, 32x128",
    ("mlp", "8x64"): "A tiny MLP",
}
PEERS = {
    "inductor": "Inductor",
    "inductor-best": "Frozen Inductor",
    "torch-tensorrt": "Torch-TensorRT",
    "trtcompile": "trtcompile",
}


def draw(rows: Rows, path: Path) -> None:
    """The old chart stays until every panel has trtcompile and a peer."""
    bars_of = {}
    for (name, call), title in PANELS.items():
        ours = rows[comparison.key(name, "trtcompile", call)]
        times = ((x, ours.beside(comparison.key(name, peer, call))) for peer, x in PEERS.items())
        known = {x: us for x, row in times if not math.isnan(us := comparison.us(row, call))}
        if len(known) < 2:
            return
        bars_of[title] = known

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "trtcompile"})
    figure, panels = plt.subplots(2, len(PANELS) // 2, figsize=(11, 3.6), layout="constrained")
    for panel, (title, shown) in zip(panels.flat, bars_of.items(), strict=True):
        colors = ["#2f7d32" if label == "trtcompile" else "#a0a0a0" for label in shown]
        bars = panel.barh(list(shown), list(shown.values()), color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(title, fontsize=10, loc="left")
        panel.set(xticks=[], frame_on=False, xmargin=0.3, ylim=(len(PEERS) - 0.5, -0.5))
        panel.tick_params(length=0)
    gpus = ", ".join(dict.fromkeys(str(run["setup"]["card"]) for run in rows.runs))
    figure.suptitle(f"Latency in µs, float16, {gpus}", fontsize=10)
    figure.savefig(path, metadata={"Date": None})
