"""examples/qwen3.py against transformers."""

from pathlib import Path

import pytest
import torch

import fa_models
from tests import runners, tiny
from tests.step import watching

EXAMPLE = Path(__file__).parents[2] / "examples" / "qwen3.py"
VARIANTS = {
    "plain": {"head_dim": 32, "tie_word_embeddings": True},
    "sliding": {"head_dim": 16, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
}
ROWS = [tiny.tokens(9), tiny.tokens(3, seed=1)]
pytestmark = pytest.mark.filterwarnings("error:Decoding is slower", "error:The decode step")


@pytest.fixture(autouse=True)
def imported(run_file):
    run_file(EXAMPLE)


@runners.only([*runners.CPU, *runners.GPU])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_padded_batch_generates_transformers_logits(runner, variant):
    model, (ids, mask) = runner.load("qwen3", **VARIANTS[variant]), tiny.pad(ROWS, "left", device=runner.device)
    with watching.tape_replays() as replays:
        out = model.generate(
            ids, attention_mask=mask, max_new_tokens=6, return_dict_in_generate=True, output_logits=True
        )
    for row, new, logits in zip(ROWS, out.sequences[:, 9:].tolist(), torch.stack(out.logits, 1), strict=True):
        runner.assert_close(logits, tiny.reference("qwen3", row + new[:-1], **VARIANTS[variant])[-6:])
    assert replays.called == (runner is runners.CPU[0])


def test_it_is_saved_and_exported(tmp_path):
    overrides, tokens = VARIANTS["sliding"], ROWS[0]
    runners.CPU[0].load("qwen3", **overrides).save_pretrained(tmp_path)
    program = fa_models.export(fa_models.AutoModelForCausalLM.from_pretrained(tmp_path), 16).module()
    program(torch.tensor([tokens[:8]]), torch.arange(8))
    logits = program(torch.tensor([tokens[8:]]), torch.tensor([8]))
    runners.CPU[0].assert_close(logits[0, 0], tiny.reference("qwen3", tokens, **overrides)[-1])


def test_it_loads_from_a_gguf_file(tmp_path):
    from tests.gguf_files import original, write

    theirs, ids = original("qwen3", **VARIANTS["plain"]), torch.tensor(ROWS[:1])
    model = fa_models.AutoModelForCausalLM.from_pretrained(write(tmp_path / "model.gguf", theirs))
    runners.CPU[0].assert_close(model(ids).logits, theirs(ids).logits)
