"""The tensors of a GGUF file, with the names and the values that they had before llama.cpp's converter."""

import re
from dataclasses import dataclass

from torch import Tensor

from ..files import gguf_config
from ..files.file_tensor import FLOATS
from ..files.gguf_file import GgufFile
from ..weights import FORMATS
from .stored import Stored

MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
OWN_LAYER_MODULES = {  # by architecture
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma2": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
IN_THE_CONFIG = (gguf_config.DIVISORS, gguf_config.SHORT_FACTORS, gguf_config.LONG_FACTORS)


def list_tensors(file: GgufFile) -> dict[str, Stored]:
    """By the model's names for them. A tensor that no model here has keeps the file's name."""
    config = gguf_config.model_config(file)
    architecture = config["model_type"]
    layer_modules = LAYER_MODULES | OWN_LAYER_MODULES.get(architecture, {})
    formats = {name.upper(): format for name, format in FORMATS.items()}
    stored: dict[str, Stored] = {}
    for key, tensor in file.tensors.items():
        if key in IN_THE_CONFIG:
            continue
        name = _model_name(key, layer_modules)
        format = formats.get(tensor.kind) if len(tensor.shape) == 2 else None
        is_interleaved = architecture == "llama" and (".q_proj." in name or ".k_proj." in name)
        if is_interleaved and (config["head_dim"] % 2 or tensor.shape[0] % config["head_dim"]):
            raise ValueError(f"In {tensor.path}, {key} is not made of heads of {config['head_dim']} paired rows.")
        has_one_added = architecture == "gemma2" and name.endswith("norm.weight")
        interleaved_head_dim = config["head_dim"] if is_interleaved else None
        stored[name] = _Converted(tensor, tensor.shape, format, interleaved_head_dim, has_one_added)
    return stored


def _model_name(key: str, layer_modules: dict[str, str]) -> str:
    module, _, parameter = key.rpartition(".")
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in layer_modules:
        return f"model.layers.{match[1]}.{layer_modules[match[2]]}.{parameter}"
    return f"{MODULES[module]}.{parameter}" if module in MODULES else key


@dataclass(frozen=True)
class _Converted(Stored):
    """Undoes what the converter did to the rows."""

    # llama.cpp's rope for Llama turns neighbouring dimensions together, so the converter interleaves a head's halves.
    interleaved_head_dim: int | None = None
    has_one_added: bool = False  # a Gemma-2 norm scales by 1 + weight, and the file holds that sum

    @property
    def expanded_from_bytes(self) -> int:
        return self.tensor.nbytes if self.format is None and self.kind not in FLOATS else 0

    def read_rows(self, first: int, stop: int) -> Tensor:
        head_dim = self.interleaved_head_dim or 1
        start = first - first % head_dim
        rows = super().read_rows(start, stop + -stop % head_dim)  # whole heads
        if self.interleaved_head_dim:
            rows = rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        rows = rows[first - start : stop - start]
        return rows.float() - 1 if self.has_one_added else rows
