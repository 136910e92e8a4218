"""Draws the time of a step against the total, from `total_budget.py --totals=... --json`."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot  # type: ignore[import-not-found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    results = sorted(json.loads(options.results.read_bytes()), key=lambda row: row["total_mib"])
    totals = [row["total_mib"] for row in results]

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(totals, [row["seconds"]["tidegate"] for row in results], "o-", label="Under a total")
    plain = statistics.median(row["seconds"]["plain"] for row in results)
    memory = max(row["memory_mib"]["plain"] for row in results)
    axes.axhline(plain, color="grey", linestyle="--", label=f"The plain script, in {memory:,} MiB")
    axes.set(xlabel="total_budget (MiB)", ylabel="Seconds a step", title=options.title)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower left")
    figure.savefig(options.image, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
