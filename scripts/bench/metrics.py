"""What is measured, and how samples become medians, spreads and ratios."""

from dataclasses import dataclass
from statistics import median
from typing import Any

OURS = "fa_models"


@dataclass(frozen=True)
class Metric:
    title: str
    higher_is_better: bool = False
    unit: float = 1  # of the printed figure; results hold tokens, seconds and bytes


METRICS = {
    "prefill": Metric("prefill tok/s", higher_is_better=True),
    "decode": Metric("decode tok/s", higher_is_better=True),
    "first_token": Metric("first token ms", unit=1e-3),
    "start_up": Metric("start-up s"),
    "peak_memory": Metric("peak RAM MB", unit=1e6),
    "peak_device_memory": Metric("peak GPU MB", unit=1e6),
}


def speeds(first: float, last: float, batch: int, prompt_length: int, new_tokens: int) -> dict[str, float]:
    """From the seconds until the first and the last token. The first belongs to the prefill; all rows count."""
    return {
        "prefill": batch * prompt_length / first,
        "decode": batch * (new_tokens - 1) / (last - first),
        "first_token": first,
    }


def summarise(samples: list[float]) -> dict[str, Any]:
    """The spread is the samples' range as a share of their median."""
    return {"median": median(samples), "spread": (max(samples) - min(samples)) / median(samples), "samples": samples}


def best(results: list[dict[str, Any]], engine: str, metric: str) -> dict[str, Any] | None:
    """The result of the engine's setting with the best median."""
    measured = [result for result in results if result["engine"] == engine and metric in result["metrics"]]
    choose = max if METRICS[metric].higher_is_better else min
    return choose(measured, key=lambda result: result["metrics"][metric]["median"], default=None)


def ratios(ours: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """By peer and metric, how many times better `ours` is than the peer's best setting for that metric."""
    table: dict[str, dict[str, Any]] = {}
    for peer in dict.fromkeys(result["engine"] for result in results if result["engine"] != OURS):
        for metric, summary in ours["metrics"].items():
            if rival := best(results, peer, metric):
                ratio = summary["median"] / rival["metrics"][metric]["median"]
                ratio = ratio if METRICS[metric].higher_is_better else 1 / ratio
                table.setdefault(peer, {})[metric] = {"ratio": ratio, "against": rival["setting"]}
    return table
