"""Draws the JSON of `fa-models bench` as an SVG bar chart: each engine's best setting, by workload."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

from fa_models.scripts.bench.metrics import OURS, best

# Mid-tones on no background, so that the chart reads on light and dark pages.
COLOURS = {OURS: "#2f81f7", "llama.cpp": "#d9822b", "transformers": "#8b949e"}
TEXT_COLOUR = "#768390"
PANELS = {"decode": "Decode, tokens/s", "prefill": "Prefill, tokens/s"}
LABEL_WIDTH, PANEL_WIDTH, LONGEST_BAR, ROW, GAP = 130, 310, 250, 18, 14


def text(x: float, y: float, content: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y + 12:.0f}" font-weight="{weight}">{escape(content)}</text>'


def bar(x: float, y: float, width: float, engine: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{ROW - 3}" rx="2" fill="{COLOURS[engine]}"/>'


def draw(report: dict[str, Any]) -> str:
    workloads = report["workloads"]
    speeds = {
        (metric, index, engine): result["metrics"][metric]["median"]
        for metric in PANELS
        for index, workload in enumerate(workloads)
        for engine in COLOURS
        if (result := best(workload["results"], engine, metric))
    }
    engines = list(dict.fromkeys(engine for _, _, engine in speeds))
    tops = [ROW + GAP / 2 + index * (len(engines) * ROW + GAP) for index in range(len(workloads) + 1)]
    lefts = {metric: LABEL_WIDTH + index * PANEL_WIDTH for index, metric in enumerate(PANELS)}

    shapes = [text(lefts[metric], 0, title, "bold") for metric, title in PANELS.items()]
    for workload, top in zip(workloads, tops, strict=False):
        shapes.append(
            text(0, top + (len(engines) - 1) * ROW / 2, "{batch} x {prompt_length} tokens".format(**workload))
        )
    for (metric, index, engine), speed in speeds.items():
        width = LONGEST_BAR * speed / max(value for key, value in speeds.items() if key[0] == metric)
        x, y = lefts[metric], tops[index] + engines.index(engine) * ROW
        shapes += [bar(x, y, width, engine), text(x + width + 6, y, f"{speed:,.{0 if speed >= 100 else 1}f}")]
    for index, engine in enumerate(engines):
        x = LABEL_WIDTH + index * 120
        shapes += [bar(x, tops[-1], ROW - 3, engine), text(x + ROW + 2, tops[-1], engine)]

    width, height = LABEL_WIDTH + len(PANELS) * PANEL_WIDTH, round(tops[-1] + ROW)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT_COLOUR}" role="img">',
            f"<title>{escape(report['model'])}, {report['dtype']}: tokens a second</title>",
            *shapes,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by `fa-models bench --json`")
    parser.add_argument("svg", type=Path, help="the chart to write")
    args = parser.parse_args()
    args.svg.write_text(draw(json.loads(args.json.read_bytes())), encoding="utf-8")
