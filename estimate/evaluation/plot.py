"""Draws the estimates, and the roofline's times, against the measurements."""

from pathlib import Path

import matplotlib  # type: ignore[import-not-found]
from emulation import Estimated
from matplotlib.figure import Figure  # type: ignore[import-not-found]

MARKERS = {"a100": "^", "h100": "o", "b200": "s"}
CREDIT = "Measurements: NVIDIA, aiconfigurator-core 0.12.0 (Apache-2.0). The band is 25% either way."


def draw(results: list[Estimated], path: Path) -> None:
    # Text stays text, and equal results give an equal file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dsconform"})
    kernels = sorted({own.row.kernel for own in results})
    panels = {
        "Time model": [1e6 * own.seconds for own in results],
        "Plain roofline": [1e6 * own.row.roofline_seconds for own in results],
    }
    measured = [1e6 * own.row.measured_seconds for own in results]
    every = [time for times in (measured, *panels.values()) for time in times]
    low, high = min(every) / 1.5, max(every) * 1.5

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (title, times) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.set(title=title, xscale="log", yscale="log", xlim=(low, high), ylim=(low, high), aspect="equal")
        axes.set(xlabel="measured, µs", ylabel="estimated, µs")
        axes.fill_between([low, high], [0.75 * low, 0.75 * high], [1.25 * low, 1.25 * high], color="0.9")
        axes.plot([low, high], [low, high], color="0.4", linewidth=0.8)
        for own, x, y in zip(results, measured, times, strict=True):
            axes.plot(x, y, MARKERS[own.row.card], color=f"C{kernels.index(own.row.kernel)}", markersize=5, alpha=0.85)
    for index, kernel in enumerate(kernels):
        axes.fill([], [], color=f"C{index}", label=kernel)
    for card, marker in MARKERS.items():
        axes.plot([], [], marker, color="0.3", label=card.upper())
    figure.legend(loc="outside right center", frameon=False)
    figure.supxlabel(CREDIT, fontsize="small")
    figure.savefig(path, metadata={"Date": None})
