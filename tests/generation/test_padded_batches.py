"""`generate` gives each row of a padded batch what it would get alone."""

import pytest
import torch

from fa_models import StaticCache
from tests import tiny
from tests.runners import on_flash


@on_flash
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batch_decodes_greedily_on_flash_with_a_static_cache(runner, family, side):
    model, rows = runner.load(family), [tiny.tokens(length, seed=length) for length in (1, 7, 3)]
    ids, mask = tiny.pad(rows, side, device=runner.device)
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(ids, attention_mask=mask, cache_implementation="static", **options)
    assert type(out.past_key_values) is StaticCache
    for i, row in enumerate(rows):
        new = out.sequences[i, 7:].tolist()
        alone = tiny.reference(family, row + new[:-1])[-9:]
        runner.assert_close(torch.stack(out.logits)[:, i], alone)
        assert runner.dtype != torch.float32 or new == alone.argmax(-1).tolist()
