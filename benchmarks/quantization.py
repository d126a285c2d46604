"""What quantised weights cost in memory and in quality, and how close to them this library and llama.cpp compute.

python benchmarks/quantization.py memory model-Q4_K_M.gguf model-Q8_0.gguf
python benchmarks/quantization.py quality model-BF16.gguf model-Q4_K_M.gguf
python benchmarks/quantization.py quality HUB_ID_OR_FOLDER --quantize q4_0

`memory` needs Linux, and `quality` needs llama-cpp-python for llama.cpp's figures.
"""

import argparse
import functools
import math
import pydoc_data.topics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fa_models import AutoModelForCausalLM, AutoTokenizer
from fa_models.modeling_common.weights import QuantizedWeight

# A process of its own for each model, because the peak never falls.
LOAD = """
import re, sys, torch
def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = status("VmRSS")
import fa_models
model = fa_models.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantize=sys.argv[2] or None)
print(model.get_memory_footprint(), status("VmHWM") - before)
"""


def memory(name: str, args: argparse.Namespace) -> str:
    output = subprocess.check_output([sys.executable, "-c", LOAD, name, args.quantize or ""])
    weights, peak = map(int, output.split())
    stored = Path(name).stat().st_size if Path(name).is_file() else weights
    return f"weights {weights / 1e6:,.0f} MB, peak beyond torch's own {peak / 1e6:,.0f} MB, {peak / stored:.3f} times"


def passages(name: str, args: argparse.Namespace) -> Tensor:
    """(passages, tokens), spread evenly over the text."""
    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text))
    rows = ids.unfold(0, args.tokens, args.tokens)
    return rows[torch.linspace(0, len(rows) - 1, min(args.passages, len(rows))).long()]


def expanded(model: nn.Module) -> nn.Module:
    """The model, with each quantised weight replaced by the floats that it stands for."""
    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), QuantizedWeight):
            module.weight = nn.Parameter(weight.dequantize())
    return model


def llama_cpp_logits(name: str, rows: Tensor) -> list[Tensor]:
    from llama_cpp import Llama

    peer = Llama(name, n_ctx=rows.shape[1], logits_all=True, n_threads_batch=torch.get_num_threads(), verbose=False)
    logits = []
    for row in rows:
        peer.reset()
        peer.eval(row.tolist())
        logits.append(torch.tensor(peer.scores[: len(row)]))
    return logits


def divergence(reference: list[Tensor], other: list[Tensor]) -> float:
    """The mean over all positions, in nats."""
    means = [
        F.kl_div(q.log_softmax(-1), p.log_softmax(-1), log_target=True, reduction="batchmean")
        for p, q in zip(reference, other, strict=True)
    ]
    return torch.stack(means).mean().item()


@torch.no_grad()
def quality(name: str, args: argparse.Namespace) -> str:
    load = functools.partial(AutoModelForCausalLM.from_pretrained, name, quantize=args.quantize)
    rows = passages(name, args)

    def logits_of(model: nn.Module) -> list[Tensor]:
        return [model(row[None]).logits[0].float() for row in rows]

    def describe(logits: list[Tensor]) -> str:
        loss = sum(F.cross_entropy(scores[:-1], row[1:]).item() for scores, row in zip(logits, rows, strict=True))
        return f"perplexity {math.exp(loss / len(rows)):.2f}, KL divergence {divergence(reference, logits):.5f}"

    reference = logits_of(expanded(load(dtype="float32", attn_implementation="eager")))
    lines = [f"\n  fa_models, dtype {dtype}: {describe(logits_of(load(dtype=dtype)))}" for dtype in args.dtypes]
    if Path(name).is_file() and find_spec("llama_cpp"):
        lines.append(f"\n  llama.cpp: {describe(llama_cpp_logits(name, rows))}")
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("memory", "quality"))
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--quantize")
    parser.add_argument("--dtypes", nargs="+", default=["auto"])
    parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="in each passage")
    args = parser.parse_args()
    for name in args.models:
        print(f"{Path(name).name}: {(memory if args.measure == 'memory' else quality)(name, args)}", flush=True)


if __name__ == "__main__":
    main()
