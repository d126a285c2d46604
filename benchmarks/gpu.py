"""Decoding speed on a GPU at released models' shapes, with random weights, and the speed of attention alone.

python benchmarks/gpu.py            # needs transformers, and some minutes for it to compile
python benchmarks/gpu.py --quick    # one model, and no transformers
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_models import AutoModelForCausalLM, Gemma2Config, LlamaConfig
from fa_models.modeling_common.backends import flash_torch, flash_triton
from fa_models.modeling_common.backends.interface import AttentionSpec, Span
from fa_models.modeling_common.step.cuda_graph import CudaGraph
from fa_models.modeling_common.weights import FORMATS, QuantizedWeight, memory_footprint

GPU, DTYPE = torch.device("cuda", 0), torch.bfloat16
PROMPT, STEPS, REPEATS = 512, 128, 3
SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "head_dim")
SHARED = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
MODELS = {
    "Llama-3.1-8B": (LlamaConfig, dict(zip(SIZES, (128256, 4096, 32, 32, 128), strict=True), **SHARED)),
    "gemma-2-9b": (Gemma2Config, dict(zip(SIZES, (256000, 3584, 42, 16, 256), strict=True), **SHARED)),
}
CALLS = ((1, 1, 512), (1, 1, 4096), (1, 1, 32768), (16, 1, 2048), (1, 5, 4096), (1, 512, 512), (1, 4096, 4096))


def seconds(run: Callable[[], object]) -> float:
    """The median of a few runs."""

    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def read_bandwidth() -> float:
    """Bytes a second, from summing 8 GiB."""
    data = torch.randn(2**31, device=GPU)
    data.sum()
    return 10 * data.nbytes / seconds(lambda: [data.sum() for _ in range(10)])


def our_model(name: str) -> Any:
    config_class, values = MODELS[name]
    return AutoModelForCausalLM.from_config(config_class(**values), dtype=DTYPE, device=GPU).eval()


def their_model(name: str) -> Any:
    import transformers

    config_class, values = MODELS[name]
    config = transformers.AutoConfig.for_model(config_class.model_type, **values)
    with GPU:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


def quantize(model: Any, name: str) -> None:
    format = FORMATS[name]
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            weight = QuantizedWeight.from_blocks(format.to_blocks(layer.weight), format, DTYPE)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    model.tie_weights()


def warmed_up(model: Any, rows: int = 1) -> Callable[[int], object]:
    """Generates so many tokens with a static cache, on which transformers compiles its step."""
    ids = torch.randint(3, 1000, (rows, PROMPT), device=GPU)
    options = {"do_sample": False, "cache_implementation": "static", "eos_token_id": None, "pad_token_id": 0}

    def generate(tokens: int) -> None:
        prompts = ids.random_(3, 1000)  # new each time, so that no prefix is reused
        out = model.generate(prompts, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options)
        assert out.shape[1] == PROMPT + tokens

    generate(8 + STEPS)
    generate(8)
    return generate


def step_seconds(generate: Callable[[int], object]) -> float:
    """The difference between two lengths of answer leaves the prompt out."""
    return (seconds(lambda: generate(8 + STEPS)) - seconds(lambda: generate(8))) / STEPS


def bytes_per_step(model: Any) -> int:
    """Every weight but the embedding table, unless the head shares it; and the cache at its mean length."""
    config = model.config
    unread = 0 if config.tie_word_embeddings else memory_footprint(model.model.embed_tokens)
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * DTYPE.itemsize
    return memory_footprint(model) - unread + per_token * (PROMPT + 8 + STEPS // 2)


def report_ours(label: str, model: Any, bandwidth: float) -> float:
    step = step_seconds(warmed_up(model))
    share = bytes_per_step(model) / step / bandwidth
    print(f"  {label} on {model.attention_kernel}: {1 / step:.1f} tokens/s, {share:.0%} of the bandwidth", flush=True)
    return step


def report_decoding(name: str, bandwidth: float, compares: bool) -> None:
    print(f"{name}, one row after a prompt of {PROMPT} tokens", flush=True)
    model = our_model(name)
    step = report_ours("bfloat16", model, bandwidth)
    quantize(model, "q8_0")
    print(f"    {step / report_ours('q8_0', model, bandwidth):.2f} times bfloat16", flush=True)
    del model
    if compares:
        theirs = step_seconds(warmed_up(their_model(name)))
        print(f"  transformers, compiled: {1 / theirs:.1f} tokens/s; our bfloat16 is {theirs / step:.2f} times that")


def attention_seconds(attend: Callable[..., torch.Tensor], rows: int, tokens: int, keys: int, head_dim: int) -> float:
    """One layer's call inside a graph. The layers have a cache each, as in a model."""
    layers = [torch.randn(2, rows, 8, keys, head_dim, dtype=DTYPE, device=GPU) for _ in range(32)]
    query = torch.randn(rows, tokens, 4096 // head_dim, head_dim, dtype=DTYPE, device=GPU)
    ends = torch.full((rows,), keys, dtype=torch.int32, device=GPU)
    span, spec = Span(ends, bounds=(keys, keys)), AttentionSpec(0, head_dim**-0.5)
    graph = CudaGraph(lambda: [attend(query, *cache, span, spec) for cache in layers][-1], GPU)
    return seconds(lambda: [graph.replay() for _ in range(10)]) / 10 / len(layers)


def through_sdpa(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: object) -> torch.Tensor:
    """torch's flash kernel with no copy around it, which needs full rows. A draft's tokens see each other here."""
    is_causal = query.shape[1] == keys.shape[2]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(query.transpose(1, 2), keys, values, is_causal=is_causal, enable_gqa=True)


def report_attention() -> None:
    print("Attention alone, with no soft-cap, in microseconds")
    print(f"{'':48}flash_triton, torch_flash_attention, SDPA's flash kernel, and ours over the faster of those")
    for head_dim in (128, 256):
        for rows, tokens, keys in CALLS:
            ways = (flash_triton.attend, flash_torch.attend, through_sdpa)
            ours, *torchs = times = [attention_seconds(way, rows, tokens, keys, head_dim) for way in ways]
            call = f"head size {head_dim}, {rows} x {tokens} tokens on {keys} keys"
            print(f"  {call:<46}", *(f"{x * 1e6:8.1f}" for x in times), f"{ours / min(torchs):6.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    torch.manual_seed(0)
    bandwidth = read_bandwidth()
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}: reads {bandwidth / 1e9:.0f} GB/s", flush=True)
    for name in list(MODELS)[: 1 if args.quick else None]:
        report_decoding(name, bandwidth, compares=not args.quick)
    report_attention()


if __name__ == "__main__":
    main()
