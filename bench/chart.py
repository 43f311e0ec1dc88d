"""Run the benchmark `hops`, and plot its results in docs/speed.svg."""

import matplotlib.pyplot as plt

from harness import PROJECT
from hops import LOWER_BOUND, run_benchmarks

SWARM_COLOR = "#2a7de1"
PEER_COLOR = "#a6adb7"


def plot_overhead(axes, title, hop_times_ms):
    names = [name for name in hop_times_ms if name != LOWER_BOUND]
    overheads_ms = [hop_times_ms[name] - hop_times_ms[LOWER_BOUND] for name in names]
    colors = [SWARM_COLOR if name.startswith("onlyne") else PEER_COLOR for name in names]
    axes.bar_label(axes.barh(names, overheads_ms, color=colors), fmt=" %.2f")
    axes.set(title=title, xlabel="ms per hop above the lower bound; lower is better")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    # A fixed hash salt and empty metadata make the file reproducible.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    empty_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure, all_axes = plt.subplots(1, 2, figsize=(10, 2.6), sharex=True, layout="constrained")
    for axes, (title, hop_times_ms) in zip(all_axes, run_benchmarks().items(), strict=True):
        plot_overhead(axes, title, hop_times_ms)
    figure.savefig(PROJECT / "docs/speed.svg", metadata=empty_metadata)


if __name__ == "__main__":
    main()
