"""Draws a part of a file from `--trace` as SVG, for the docs. Perfetto shows far more."""

import argparse
import json
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, ROW, PLOT = 900, 100, 20, 70
COLOURS = {"label": "#c9d7ea", "copy": "#f0b46a", "wait": "#e9a3a3"}
COMPUTE = "#5b8fc9"
LEVELS = {"reserved": "#888888", "live": "#2f6db5", "pending": "#d9822b"}

Event = dict[str, Any]


class Picture:
    def __init__(self, begin: float, end: float) -> None:
        self.begin, self.end = begin, end
        self.parts: list[str] = []
        self.y = 26.0
        self.rows: dict[int, float] = {}

    def x(self, time: float) -> float:
        share = min(max((time - self.begin) / (self.end - self.begin), 0), 1)
        return round(LEFT + share * (WIDTH - LEFT - 10), 1)

    def text(self, x: float, y: float, text: str, colour: str = "#222222") -> None:
        text = escape("".join(c if c.isprintable() else "?" for c in text))
        self.parts.append(f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}">{text}</text>')

    def axis(self) -> None:
        for tick in range(8):
            offset = (self.end - self.begin) * tick / 8
            self.text(self.x(self.begin + offset), 14, f"| {offset / 1000:.1f} ms", "#666666")

    def track(self, name: str, slices: list[Event]) -> None:
        self.text(4, self.y + 13, name)
        self.rows |= {event["tid"]: self.y + ROW / 2 for event in slices}
        ends: list[float] = []
        depth = 1
        for event in slices:
            # Transfers that are in flight together share a row.
            outer = [] if event["cat"] == "copy" else [end for end in ends if end > event["ts"]]
            ends = [*outer, event["ts"] + event["dur"]]
            left, right = self.x(event["ts"]), self.x(ends[-1])
            if right - left < 0.3:
                continue
            depth, y = max(depth, len(ends)), self.y + (len(ends) - 1) * ROW
            self.parts.append(
                f'<rect x="{left}" y="{y}" width="{right - left:.1f}" height="{ROW - 2}" '
                f'fill="{COLOURS.get(event["cat"], COMPUTE)}" stroke="white" stroke-width=".4"/>'
            )
            if event["cat"] != "copy" and len(event["name"]) * 5.6 < right - left:
                self.text(left + 2, y + 13, event["name"])
        self.y += depth * ROW + 8

    def arrow(self, tail: Event, head: Event) -> None:
        if tail["tid"] in self.rows and head["tid"] in self.rows:
            self.parts.append(
                f'<path d="M{self.x(tail["ts"])} {self.rows[tail["tid"]]}L{self.x(head["ts"])} '
                f'{self.rows[head["tid"]]}" stroke="#444" stroke-width=".5" marker-end="url(#a)"/>'
            )

    def memory(self, counters: list[Event]) -> None:
        top = max(event["args"]["reserved"] for event in counters)
        self.y += PLOT + 6
        for row, (level, colour) in enumerate(LEVELS.items()):
            steps = {self.x(event["ts"]): event["args"][level] for event in counters}
            path = "".join(f"H{x}V{self.y - PLOT * size / top:.0f}" for x, size in steps.items())
            path = f"M{LEFT} {self.y}{path}H{WIDTH - 10}"
            self.parts.append(f'<path d="{path}" fill="none" stroke="{colour}"/>')
            most = max(steps.values()) / (1 << 20)
            self.text(4, self.y - PLOT + 10 + 16 * row, f"{level} ≤ {most:.0f} MiB", colour)

    def svg(self) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {self.y + 8:.0f}" '
            'font-family="sans-serif" font-size="10">\n<marker id="a" markerWidth="8" '
            'markerHeight="8" refX="8" refY="4" orient="auto"><path d="M0 0L8 4L0 8z"/></marker>\n'
            '<rect width="100%" height="100%" fill="white"/>\n'
            + "\n".join(self.parts)
            + "\n</svg>\n"
        )


def draw(events: list[Event], begin: float, end: float) -> str:
    picture = Picture(begin, end)
    picture.axis()
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        shown = event["ph"] == "X" and event["dur"] > (end - begin) / 2000
        if shown and begin < event["ts"] + event["dur"] and event["ts"] < end:
            tracks[names[event["tid"]].split(" (")[0]].append(event)
    for name, slices in sorted(tracks.items()):
        picture.track(name, slices)
    tails = {event["id"]: event for event in events if event["ph"] == "s"}
    for head in events:
        if head["ph"] == "f" and begin < tails[head["id"]]["ts"] and head["ts"] < end:
            picture.arrow(tails[head["id"]], head)
    picture.memory([e for e in events if e["name"] == "device bytes" and e["ts"] < end])
    return picture.svg()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--at", required=True, help="starts at the last slice of this name")
    parser.add_argument("--ms", type=float, default=100, help="how much to draw")
    arguments = parser.parse_args()
    events = json.loads(arguments.trace.read_text())["traceEvents"]
    starts = [event["ts"] for event in events if event["name"] == arguments.at]
    if not starts:
        parser.error(f"no slice is called {arguments.at!r}")
    arguments.svg.write_text(draw(events, max(starts), max(starts) + arguments.ms * 1000))


if __name__ == "__main__":
    main()
