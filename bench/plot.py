#!/usr/bin/env python3
"""Draws our speed-up over cuDNN from the output of `run.py prefill decode`. Needs matplotlib."""

import argparse
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

COLOURS = {"prefill": "#2a6fb0", "decode": "#d9822b"}


def speed_ups(output: str) -> dict[str, float]:
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for line in output.splitlines():
        if line.startswith(tuple(COLOURS)):
            case, name, time, *_ = line.split("\t")
            times[case].setdefault(name, float(time.removesuffix(" us")))
    return {case: us["cudnn"] / us["kernelwire"] for case, us in times.items() if "cudnn" in us}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="what run.py printed")
    parser.add_argument("image", type=Path, help="the file to write, such as attention.png")
    args = parser.parse_args()

    ratios = speed_ups(args.output.read_text())
    figure, axes = pyplot.subplots(figsize=(7.5, 1 + len(ratios) / 5), layout="constrained")
    colours = [COLOURS[case.split()[0]] for case in ratios]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(min(1, *ratios.values()) - 0.05, max(ratios.values()) + 0.05)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_xlabel("cuDNN's time / kernelwire's time")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
