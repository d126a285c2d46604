"""Compares this version's speed with another's, in turns, on SmolLM2-135M-Instruct.

python benchmarks/against_other_version.py /path/to/the/other/environment/bin/python [ROUNDS]

Each version runs in a process of its own. A ratio is the median, over the rounds, of the other's time over ours.
"""

import json
import statistics
import subprocess
import sys
import time

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
# name: (rows, prompt length, further settings)
WORKLOADS = {
    "1x512": (1, 512, {}),
    "1x4096": (1, 4096, {}),
    "8x128": (8, 128, {}),
    "1x32 sampled": (1, 32, {"do_sample": True, "top_p": 0.9}),
    "8 ragged": (8, 256, {}),
}


def serve():
    """Answers each workload's name with the seconds of its prefill and of its decoding."""
    import torch

    from fa_models import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOL)
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4)
    print("ready", flush=True)
    for line in sys.stdin:
        rows, length, settings = WORKLOADS[line.strip()]
        ids, times = torch.randint(10, 30000, (rows, length), generator=torch.Generator().manual_seed(0)), []
        lengths = torch.tensor([8, 16, 24, 32, 48, 64, 128, 256] if "ragged" in line else [length] * rows)
        mask = torch.arange(length).flip(0) < lengths[:, None]
        settings = {**settings, "stopping_criteria": [lambda *_, times=times: bool(times.append(time.perf_counter()))]}
        start = time.perf_counter()
        model.generate(ids, attention_mask=mask, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **settings)
        print(json.dumps({"prefill": times[0] - start, "decode": times[-1] - times[0]}), flush=True)


def compare(other_python, rounds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([python, __file__, "--serve"], **pipes) for python in (sys.executable, other_python)]
    for worker in workers:
        worker.stdout.readline()

    def ask(worker, name):
        print(name, file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    for name, (_, length, _) in WORKLOADS.items():
        pairs = []
        for turn in range(rounds if length < 4096 else -(-rounds // 2)):
            order = -1 if turn % 2 else 1
            pairs.append([ask(worker, name) for worker in workers[::order]][::order])
        for phase in ("prefill", "decode"):
            ratios = [other[phase] / ours[phase] for ours, other in pairs]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name:14} {phase:8} {statistics.median(ratios):.2f}x ({spread})", flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    serve() if sys.argv[1] == "--serve" else compare(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 7)
