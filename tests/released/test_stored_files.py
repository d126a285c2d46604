"""The checkpoint, exports and answer file that release 0.1.0 wrote still open. write.py made them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from fa_models import AutoModelForCausalLM, AutoTokenizer
from fa_models.modeling_common.export import formats
from fa_models.scripts.main import main
from tests.released.interface import STORED

EXPECTED = load_file(STORED / "expected.safetensors")
IDS, LOGITS = EXPECTED["ids"], EXPECTED["logits"]


def test_the_checkpoint_gives_the_same_ids_settings_and_logits():
    tokenizer = AutoTokenizer.from_pretrained(STORED / "checkpoint")
    assert tokenizer.encode("the cat sat on the mat, hello there") == IDS[0].tolist()
    model = AutoModelForCausalLM.from_pretrained(STORED / "checkpoint")
    assert model.generation_config.repetition_penalty == 1.3
    torch.testing.assert_close(model(IDS).logits, LOGITS, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("file_format", "name"), [("pt2", "model.pt2"), pytest.param("executorch", "model.pte", marks=pytest.mark.slow)]
)
def test_an_export_gives_the_same_logits(file_format, name):
    if file_format == "executorch":
        pytest.importorskip("executorch")
    program = formats.load(file_format, STORED / name)
    for positions in torch.arange(8).split([5, 1, 2]):
        torch.testing.assert_close(program(IDS[:, positions], positions), LOGITS[:, positions[-1:]], atol=1e-4, rtol=0)


def test_the_answer_file_is_resumed_with_the_same_answers(tmp_path):
    released, output = (STORED / "answers.jsonl").read_bytes().splitlines(keepends=True), tmp_path / "answers.jsonl"
    output.write_bytes(released[0] + released[1][:20])  # as a run that was killed would leave it
    files = ["--input", str(STORED / "prompts.jsonl"), "--output", str(output), "--resume"]
    assert main(["generate", str(STORED / "checkpoint"), *files, "--max-new-tokens", "6", "--device", "cpu"]) == 0
    lines = output.read_bytes().splitlines(keepends=True)
    assert lines[0] == released[0] and len(lines) == len(released)
    answers = {answer["line"]: answer for answer in map(json.loads, lines)}
    for answer in map(json.loads, released):
        assert {key: answers[answer["line"]][key] for key in answer} == answer  # later releases may add keys
