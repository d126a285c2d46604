"""A benchmark's results as text."""

from typing import Any

from .metrics import METRICS


def format_header(report: dict[str, Any]) -> str:
    weights = "random weights, " if report["random_weights"] else ""
    return "\n".join(
        [
            f"{report['model']}: {weights}{report['dtype']} on {report['device']}, {report['threads']} threads",
            ", ".join(f"{name}: {value}" for name, value in report["machine"].items()),
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
            f"Read bandwidth: {report['bandwidth'] / 1e9:.1f} GB/s",
            "Figures are medians, ± half the range. A ratio is against the peer's best setting; above 1 we are ahead.",
        ]
    )


def format_workload(workload: dict[str, Any]) -> str:
    results = [result for result in workload["results"] if not result["error"]]
    metrics = [metric for metric in METRICS if any(metric in result["metrics"] for result in results)]
    title = "batch {batch}, prompt {prompt_length}, new {new_tokens}".format(**workload)
    rows = [[title, *(METRICS[metric].title for metric in metrics), "of bandwidth", "runs"]]
    for result in results:
        figures = [format_figure(result["metrics"].get(metric), METRICS[metric].unit) for metric in metrics]
        runs = len(result["metrics"]["decode"]["samples"])
        rows.append(
            [f"{result['engine']}:{result['setting']}", *figures, f"{result['bandwidth_share']:.0%}", str(runs)]
        )
        for peer, ratios in result.get("ratios", {}).items():
            cells = [f"{ratios[metric]['ratio']:.2f}x" if metric in ratios else "" for metric in metrics]
            rows.append([f"  against {peer}", *cells, "", ""])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
    lines += [
        "{engine}:{setting} failed: {error}".format(**result) for result in workload["results"] if result["error"]
    ]
    return "\n".join(filter(None, [*lines, workload["caveat"]]))


def format_figure(summary: dict[str, Any] | None, unit: float) -> str:
    if summary is None:
        return ""
    value = summary["median"] / unit
    spread = f" ±{summary['spread'] / 2:.0%}" if len(summary["samples"]) > 1 else ""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}{spread}"


def format_report(report: dict[str, Any]) -> str:
    return "\n\n".join([format_header(report), *map(format_workload, report["workloads"])])
