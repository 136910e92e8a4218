"""Draws two SVG plots from the JSON of `./dev bench-peers --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

# Matplotlib has an environment of its own, which the type checker does not read.
import matplotlib.pyplot as plt  # type: ignore[import-not-found]

# Okabe and Ito's colours, which people with any colour vision can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"]
MARKERS = "os^DvP"
STYLE = {
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.15,
    "font.size": 11,
    "grid.color": "#dddddd",
    "legend.frameon": False,
    # A plot with its own ground reads the same on a light page and on a dark one.
    "savefig.facecolor": "white",
    # The same figures give the same file.
    "svg.hashsalt": "tidegate",
    # A trace's name may hold a dollar sign.
    "text.parse_math": False,
}

Json = dict[str, Any]


def new_plot(report: Json, title: str, height: float) -> Any:
    figure, axes = plt.subplots(figsize=(8, height))
    where = (
        f"On {report['gpu']}"
        if report["gpu"]
        else "Stand-in figures, no GPU: they measure each allocator's own code, not a driver"
    )
    figure.suptitle(title, fontweight="bold")
    figure.supxlabel(
        f"{where}\n{report['versions']}; {report['processor']}", fontsize=9, color="#555555"
    )
    return axes


def draw_traces(report: Json, rows: list[Json]) -> Any:
    names = report["allocators"]
    height = 1.8 + 0.23 * len(rows) * (len(names) + 1)
    axes = new_plot(report, "Time to allocate and free a block, by trace", height)
    step = 1 / (len(names) + 1)
    for index, name in enumerate(names):
        offset = (index - (len(names) - 1) / 2) * step
        bars = axes.barh(
            [row + offset for row in range(len(rows))],
            [row["figures"][name] for row in rows],
            height=0.9 * step,
            color=COLOURS[index],
            label=name,
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=10)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("nanoseconds (less is better)")
    axes.grid(axis="x")
    return axes


def draw_live_blocks(report: Json, rows: list[Json]) -> Any:
    axes = new_plot(report, "Time to free a random block and allocate another", 5)
    counts = [int(row["name"]) for row in rows]
    for index, name in enumerate(report["allocators"]):
        times = [row["figures"][name] for row in rows]
        axes.loglog(counts, times, color=COLOURS[index], marker=MARKERS[index], label=name)
        axes.annotate(
            f"{times[-1]:,.0f}",
            (counts[-1], times[-1]),
            xytext=(8, 0),
            textcoords="offset points",
            va="center",
            fontsize=10,
        )
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.margins(0.1)
    axes.set_xlabel("live blocks")
    axes.set_ylabel("nanoseconds, log scale (less is better)")
    axes.grid()
    return axes


PLOTS = {
    "traces": ("peers-traces.svg", draw_traces),
    "random": ("peers-live-blocks.svg", draw_live_blocks),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-peers --plot", description=__doc__)
    parser.add_argument("json", type=Path, help="the benchmark's output")
    parser.add_argument("folder", type=Path, help="where the plots go")
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.json.read_bytes())
        rows = {table: report["tables"][table]["rows"] for table in PLOTS}
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError):
        parser.error(f"{arguments.json} is not the output of --json with --rows={','.join(PLOTS)}")
    plt.rcParams.update(STYLE)
    for table, (file, draw) in PLOTS.items():
        axes = draw(report, rows[table])
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
        axes.figure.savefig(arguments.folder / file, metadata={"Date": None, "Creator": None})
        print(arguments.folder / file)


if __name__ == "__main__":
    main()
