"""LoRA's options, and adapters whose every weight matters."""

import torch

OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True, "lora_alpha": 5, "lora_dropout": 0.1},
    "patterns": {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"layers\.1\..*down_proj": 20}},
    "one layer": {"layers_to_transform": [1]},
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "tied lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole head": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "whole embeddings": {"modules_to_save": ["embed_tokens"]},
    "tied tables": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": list(range(1, 128, 2))},
    "head's tokens": {"trainable_token_indices": {"lm_head": list(range(1, 128, 2))}},
    "other tokens in each": {"trainable_token_indices": {"embed_tokens": [*range(64)], "lm_head": [*range(64, 128)]}},
}


def trained_lora(model, **options):
    """What it would train gets the same noise, whichever library's model it wraps."""
    import peft

    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "down_proj"], **options}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for _, weight in sorted(model.named_parameters()):
        if weight.requires_grad:
            noise = 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
            weight.data = weight.data + noise
    return model.eval()
