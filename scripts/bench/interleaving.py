"""Runs one workload on every engine and setting in turn, each in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .engines import Job
from .metrics import OURS, best, speeds, summarise

TRIALS = 2  # before a peer's setting is dropped, so that one disturbed run can't cost the peer its best
CLOSE_ENOUGH = 0.95  # of the peer's best speed keeps a setting in the benchmark


class Runner:
    """A job's worker process and its samples so far. A worker that fails ends only its own part in the benchmark."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.seconds_used = 0.0
        self.description = self.error = ""
        launched = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": str(job.threads)},
        )
        if loaded := self.ask(json.dumps(asdict(job))):
            self.samples["start_up"].append(time.perf_counter() - launched)
            self.description = loaded["description"]

    def ask(self, line: str) -> dict[str, Any] | None:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(line, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        reply = json.loads(answer) if answer else {"error": f"the process ended with status {self.process.wait()}"}
        if "error" not in reply:
            return reply
        self.error = reply["error"]
        self.samples.clear()
        self.stop()
        progress(self.job, f"failed: {self.error}")
        return None

    def measure(self) -> None:
        if self.running and (reply := self.ask("run")):
            first, last = reply["seconds"]
            self.seconds_used += last
            sample = speeds(first, last, len(self.job.prompts), len(self.job.prompts[0]), self.job.new_tokens)
            for metric, value in sample.items():
                self.samples[metric].append(value)
            self.samples.update({metric: [peak] for metric, peak in reply["peaks"].items() if peak is not None})
            progress(self.job, f"prefill {sample['prefill']:.1f}, decode {sample['decode']:.1f} tokens/s")

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    def stop(self) -> None:
        if self.running:
            self.process.kill()
        with suppress(BrokenPipeError):
            self.process.__exit__(None, None, None)

    def result(self) -> dict[str, Any]:
        return {
            "engine": self.job.engine,
            "setting": self.job.setting,
            "description": self.description,
            "error": self.error or None,
            "metrics": {metric: summarise(samples) for metric, samples in self.samples.items()},
        }


def run_in_turns(
    jobs: list[Job], repeats: int, budget: float, between_rounds: Callable[[], None]
) -> list[dict[str, Any]]:
    """The jobs take turns until `repeats` or `budget` is used up. A peer's slower settings drop out early."""
    runners: list[Runner] = []
    with ExitStack() as stack:
        for job in jobs:
            runners.append(Runner(job))
            stack.callback(runners[-1].stop)
            runners[-1].measure()
            stop_finished(runners, repeats, budget)  # now, to free their memory
        between_rounds()
        while running := [runner for runner in runners if runner.running]:
            for runner in running:
                runner.measure()
            stop_finished(runners, repeats, budget)
            between_rounds()
    return [runner.result() for runner in runners]


def stop_finished(runners: list[Runner], repeats: int, budget: float) -> None:
    results = [runner.result() for runner in runners]
    for runner, result in zip(runners, results, strict=True):
        runs = len(runner.samples.get("decode", ()))
        if runs >= repeats or runner.seconds_used >= budget or (runs >= TRIALS and not is_contender(result, results)):
            runner.stop()


def is_contender(result: dict[str, Any], results: list[dict[str, Any]]) -> bool:
    return result["engine"] == OURS or any(
        max(result["metrics"][metric]["samples"]) >= CLOSE_ENOUGH * leader["metrics"][metric]["median"]
        for metric in ("prefill", "decode")
        if metric in result["metrics"] and (leader := best(results, result["engine"], metric))
    )


def progress(job: Job, message: str) -> None:
    print(f"{len(job.prompts)}x{len(job.prompts[0])} {job.engine}:{job.setting} {message}", file=sys.stderr)
