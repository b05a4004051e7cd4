"""Draws the results of latency.py as a bar chart, each panel's bars relative to its slowest."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

#: By workload and the label of its call.
PANELS = {
    ("resnet50-b1", ""): "ResNet-50, batch 1",
    ("bert-b1", ""): "BERT-base, 1x128",
    ("llm-135m", "decode"): "Llama 135M, decode",
    ("llm-1b", "decode"): "Llama 1B, decode",
    ("resnet50-b32", ""): "ResNet-50, batch 32",
    ("bert-b32", ""): "BERT-base, 32x128",
    ("llm-135m", "prefill"): "Llama 135M, prefill of 128",
    ("llm-1b", "prefill"): "Llama 1B, prefill of 128",
}
PEERS = {
    "inductor": "Inductor",
    "inductor-graph": "Inductor",
    "torch-tensorrt": "Torch-TensorRT",
    "trtcompile": "trtcompile",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.results]
    times = {
        (row["workload"], call, row["peer"]): us
        for run in runs
        for row in run["results"]
        for call, us in row["us"].items()
    }

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(2, len(PANELS) // 2, figsize=(11, 3.2), layout="constrained")
    for panel, (key, title) in zip(panels.flat, PANELS.items(), strict=True):
        shown = {label: us for peer, label in PEERS.items() if (us := times.get((*key, peer)))}
        colors = ["#2f7d32" if label == "trtcompile" else "#a0a0a0" for label in shown]
        bars = panel.barh(list(shown), list(shown.values()), color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(title, fontsize=10, loc="left")
        panel.set(xticks=[], frame_on=False, xmargin=0.3, ylim=(2.5, -0.5))
        panel.tick_params(length=0)
    gpus = ", ".join(dict.fromkeys(run["gpu"] for run in runs))
    figure.suptitle(f"Latency in µs, float16, {gpus}", fontsize=10)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
