"""Tiny checkpoints written by transformers, and transformers' logits for them.

The weights are large enough that attention is far from uniform: dropping a window, a cap or a scale shows.
"""

import functools
import json
import tempfile
from pathlib import Path

import torch
import transformers

from fa_models import AutoModelForCausalLM

VOCAB, WINDOW, THRESHOLD = 128, 4, 16
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "gemma2": {
        "sliding_window": WINDOW,
        "head_dim": 16,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
}
LONGROPE = {  # overrides for phi3
    "sliding_window": None,
    "original_max_position_embeddings": THRESHOLD,
    "rope_scaling": {
        "rope_type": "longrope",
        "short_factor": [1.1 + 0.1 * i for i in range(8)],
        "long_factor": [3.0 + i for i in range(8)],
    },
}

_folders = tempfile.TemporaryDirectory(prefix="fa-models-tests-")
transformers.logging.disable_progress_bar()


@functools.cache
def _write(family, overrides):
    config = transformers.AutoConfig.for_model(
        family, **{**COMMON, **FAMILIES.get(family, {}), **json.loads(overrides)}
    )
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng([]), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(weight + 0.2 * noise if "norm" in name else noise * 1.6 * weight.shape[-1] ** -0.5)
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    model.save_pretrained(folder)
    return folder, model.requires_grad_(False)


def checkpoint(family, **overrides):
    """The folder. It is shared between tests: copy it before changing it."""
    return _write(family, json.dumps(overrides, sort_keys=True))[0]


def load(family="llama", **options):
    """This library's model. The options go to `from_pretrained`."""
    return AutoModelForCausalLM.from_pretrained(checkpoint(family), **options)


def oracle(family, **overrides):
    """transformers' model, with eager attention in float32."""
    return _write(family, json.dumps(overrides, sort_keys=True))[1]


def reference(family, tokens, **overrides):
    """(tokens, vocab) logits of one unpadded row, with no cache."""
    return oracle(family, **overrides)(torch.tensor([tokens]), use_cache=False).logits[0]


def tokens(count, seed=0):
    return torch.randint(1, VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def feed(model, cache, tokens, **options):
    """(tokens, vocab) logits of one row that continues a cache."""
    return model(torch.tensor([tokens], device=model.device), past_key_values=cache, **options).logits[0]


def pad(rows, side, pad_id=0, device="cpu"):
    """input_ids and attention_mask. `side` is "left", "right" or "holes"."""
    width = max(map(len, rows)) + (2 if side == "holes" else 0)
    ids, mask = torch.full((len(rows), width), pad_id), torch.zeros(len(rows), width, dtype=torch.long)
    for i, row in enumerate(rows):
        order = {
            "left": torch.arange(width).flip(0),
            "right": torch.arange(width),
            "holes": torch.randperm(width, generator=torch.Generator().manual_seed(i)),
        }[side]
        columns = order[: len(row)].sort().values
        ids[i, columns], mask[i, columns] = torch.tensor(row, dtype=torch.long), 1
    return ids.to(device), mask.to(device)
