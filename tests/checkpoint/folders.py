"""Reading, editing and comparing the checkpoints that the tests make."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from fa_models import AutoModelForCausalLM
from tests import tiny

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
IDS = torch.tensor([tiny.tokens(20)])
load = AutoModelForCausalLM.from_pretrained


def first_shard(folder):
    return min(folder.glob("model-*"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    save_file(change(tensors), folder / SINGLE, {"format": "pt"})


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def load_in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_same(model, other=None):
    torch.testing.assert_close(model(IDS).logits, (other or tiny.oracle("llama"))(IDS).logits, atol=1e-4, rtol=0)
