"""Wrote stored/ and model_files/. They record release 0.1.0, commit 9f729b6, so they are never written again.

With that commit installed, with its `executorch` extra:  python -m tests.released.write CHECKOUT_OF_THAT_COMMIT
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import fa_models
from fa_models.scripts.main import main
from tests import tiny
from tests.released.interface import MODEL_FILES, STORED, describe
from tests.text import vocabularies

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
PROMPTS = [
    {"id": "first", "prompt": "hello world"},
    {"messages": [{"role": "system", "content": "a b c"}, {"role": "user", "content": "the cat sat on the mat"}]},
    {"id": 3, "prompt": "où"},
]
# These have no underscore, but only the library itself calls them, and the manual never named them.
CACHE_PLUMBING = (
    "FIRST_SIZE admit changing check_usable claimed commit explain_overflow find_past ignore_positions is_allocated "
    "keys_and_values note_writer reserve rewind writing"
)
INTERNAL = {
    "Cache": CACHE_PLUMBING.split(),
    "Chunk": ["__init__", "begin", "commit", "set_positions", "to_columns", "to_model"],
    "CausalLM": ["attention_needs"],
    "Config": ["from_checkpoint", "local_kv_heads"],
}


def copy_model_files(checkout):
    MODEL_FILES.mkdir()
    for family in tiny.FAMILIES:
        source = (checkout / "models" / f"{family}.py").read_text()
        (MODEL_FILES / f"{family}.py").write_text(source.replace("\nfrom .", "\nfrom fa_models."))


def write_interface():
    def is_internal(name):
        owner, _, member = name.rpartition(".")
        return any(owner.endswith(ending) and member in members for ending, members in INTERNAL.items())

    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items() if not is_internal(name)]
    (STORED / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_checkpoint(folder):
    with tempfile.TemporaryDirectory() as source:
        tokenizer = fa_models.AutoTokenizer.from_pretrained(vocabularies.save(Path(source), vocabularies.byte_level()))
    tokenizer.save_pretrained(folder)

    model = fa_models.AutoModelForCausalLM.from_pretrained(
        tiny.checkpoint("mistral", **SIZES, vocab_size=len(tokenizer))
    )
    model.generation_config.update(repetition_penalty=1.3, eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(folder, max_shard_size="60KB")
    ids = tokenizer("the cat sat on the mat, hello there", return_tensors="pt").input_ids
    with torch.no_grad():
        save_file({"ids": ids, "logits": model(ids).logits}, STORED / "expected.safetensors")


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


if __name__ == "__main__":
    STORED.mkdir()
    copy_model_files(Path(sys.argv[1]))
    write_interface()
    write_checkpoint(checkpoint := STORED / "checkpoint")
    for file_format, name in (("pt2", "model.pt2"), ("executorch", "model.pte")):
        command("export", checkpoint, "--format", file_format, "--max-cache-len", 32, "--output", STORED / name)
    (STORED / "prompts.jsonl").write_text("".join(f"{json.dumps(prompt)}\n" for prompt in PROMPTS))
    files = ["--input", STORED / "prompts.jsonl", "--output", STORED / "answers.jsonl"]
    command("generate", checkpoint, *files, "--max-new-tokens", 6)
