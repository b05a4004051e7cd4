"""Draws the results of latency.py as a bar chart, each model's bars relative to its slowest."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

MODELS = {
    "resnet50-b1": "ResNet-50, batch 1",
    "resnet50-b32": "ResNet-50, batch 32",
    "bert-b1": "BERT-base, 1x128",
    "bert-b32": "BERT-base, 32x128",
}
PEERS = {"inductor": "Inductor", "torch-tensorrt": "Torch-TensorRT", "trtcompile": "trtcompile"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    run = json.loads(arguments.results.read_text())
    times = {(row["workload"], row["peer"]): row["us"].get("") for row in run["results"]}
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(
        1, len(MODELS), figsize=(10, 1.8), sharey=True, layout="constrained"
    )
    for panel, (name, title) in zip(panels, MODELS.items(), strict=True):
        shown = {
            label: times[name, peer] for peer, label in PEERS.items() if times.get((name, peer))
        }
        colors = ["#2f7d32" if label == "trtcompile" else "#a0a0a0" for label in shown]
        bars = panel.barh(list(shown), list(shown.values()), color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(title, fontsize=10, loc="left")
        panel.set(xticks=[], frame_on=False, xmargin=0.3)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.suptitle(f"Latency in µs, float16, {run['gpu']}", fontsize=10)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
