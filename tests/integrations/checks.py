"""What the tests of other packages share."""

import torch
import transformers

from fa_models import AutoModelForCausalLM
from tests import tiny

IDS = torch.tensor([tiny.tokens(12)])
WITH_LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def load(family="llama"):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family))


def load_in_transformers(family="llama"):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family), attn_implementation="eager")


def assert_generates_as(model, reference):
    out = model.generate(input_ids=IDS, cache_implementation="static", **WITH_LOGITS)
    expected = reference(input_ids=out.sequences[:, :-1]).logits[0, -6:]
    torch.testing.assert_close(torch.cat(out.logits), expected, atol=1e-4, rtol=0)
