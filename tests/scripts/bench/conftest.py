import json

import pytest

TINY = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@pytest.fixture
def config_file(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps({**TINY, **changes}))
        return tmp_path / "config.json"

    return write
