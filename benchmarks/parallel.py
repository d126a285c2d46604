"""Each rank's peak memory and the decoding speed, with random weights at Llama-3.2-1B's shape.

python benchmarks/parallel.py write FOLDER
python benchmarks/parallel.py measure FOLDER
torchrun --nproc-per-node 2 benchmarks/parallel.py measure FOLDER
"""

import argparse
import os
import statistics

import torch
from generation import step_ms

from fa_models import LlamaConfig, LlamaForCausalLM
from fa_models.scripts.bench.worker import peak_resident_bytes

SHAPE = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    eos_token_id=None,
)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return peak_resident_bytes()


def measure(args: argparse.Namespace) -> None:
    rank = os.environ.get("RANK")
    model = LlamaForCausalLM.from_pretrained(args.folder, device="auto", tp_plan="auto" if rank else None)
    prompt = torch.randint(SHAPE.vocab_size, (1, args.prompt_tokens), generator=torch.Generator().manual_seed(0))
    rates = [1e3 / step_ms(model, prompt, args.new_tokens) for _ in range(1 + args.runs)]  # the first warms up
    print(
        f"{f'rank {rank}' if rank else 'one process'}, {model.attention_kernel}, threads {torch.get_num_threads()}: "
        f"weights {model.get_memory_footprint() / 1e9:.2f} GB, peak {peak_bytes(model.device) / 1e9:.2f} GB, "
        f"{statistics.median(rates[1:]):.1f} tokens/s\n",
        end="",  # one write, so that the ranks' lines don't interleave
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("write", "measure"))
    parser.add_argument("folder", help="for the 2.5 GB checkpoint")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    if args.action == "write":
        torch.manual_seed(0)
        LlamaForCausalLM.from_config(SHAPE, dtype=torch.bfloat16).save_pretrained(args.folder)
    else:
        measure(args)


if __name__ == "__main__":
    main()
