"""Whether memory stays flat over 1,000 generations of varying batch, prompt length and reply length.

python benchmarks/memory.py                 # a small Llama with random weights
python benchmarks/memory.py --model HUB_ID_OR_FOLDER --device cuda
"""

import argparse
import random
import sys

import torch

from fa_models import AutoModelForCausalLM, LlamaConfig, StaticCache
from fa_models.scripts.bench.worker import peak_resident_bytes

SMALL = LlamaConfig(vocab_size=1024, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
MOST_ROWS, LONGEST_PROMPT, LONGEST_REPLY = 4, 400, 32
PARTS, WARM_UP_PARTS = 10, 2
ALLOWED_GROWTH = 0.02


def used_mib(device: torch.device) -> float:
    return (torch.cuda.memory_reserved(device) if device.type == "cuda" else peak_resident_bytes()) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--generations", type=int, default=1000)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    if args.model:
        model = AutoModelForCausalLM.from_pretrained(args.model, device=args.device)
    else:
        model = AutoModelForCausalLM.from_config(SMALL, device=args.device, dtype="bfloat16").eval()
    reused = StaticCache(model.config, max_batch_size=MOST_ROWS, max_cache_len=LONGEST_PROMPT + LONGEST_REPLY)
    caches = [{"cache_implementation": "dynamic"}, {"cache_implementation": "static"}, {"past_key_values": reused}]

    per_part, peaks = args.generations // PARTS, []
    for part in range(1, PARTS + 1):
        readings = []
        for _ in range(per_part):
            rows, width = random.randint(1, MOST_ROWS), random.randint(1, LONGEST_PROMPT)
            ids = torch.randint(model.config.vocab_size, (rows, width))
            model.generate(
                ids,
                attention_mask=torch.arange(width) >= torch.randint(width, (rows, 1)),
                max_new_tokens=random.randint(1, LONGEST_REPLY),
                do_sample=random.random() < 0.5,
                **random.choice(caches),
            )
            readings.append(used_mib(model.device))
        peaks.append(max(readings))
        print(f"{part * per_part:>6} generations: at most {peaks[-1]:.1f} MiB", flush=True)

    growth = peaks[-1] / max(peaks[:WARM_UP_PARTS]) - 1
    print(f"Growth after the first {WARM_UP_PARTS * per_part}: {growth:+.1%}")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
