"""Whole decode steps on the Triton kernels: how many launches they take, and what they compute."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from fa_models import AutoConfig, AutoModelForCausalLM
from fa_models.modeling_common.kernels.gpu.card import Card, card_of
from fa_models.modeling_common.step import rehearsal
from fa_models.modeling_common.weights import FORMATS
from tests import runners, tiny
from tests.doubles import cuda_graph as graph_double

pytestmark = pytest.mark.filterwarnings("error:The decode step could not be captured", "error:A Triton kernel steps")
ON_TRITON = [runners.INTERPRETED, *(runner for runner in runners.GPU if runner.provider == "triton")]
LAYER = {"norms_and_sum": 2, "products": 4, "turn_and_write": 1, "attention": 1, "merge_splits": 1}


@pytest.fixture(autouse=True)
def nothing_probed_yet():
    card_of.cache_clear()


class Counting(TorchDispatchMode):
    """Counts Triton's launches, and torch's operators that do more than make a view."""

    def __init__(self):
        super().__init__()
        self.counts, self.card = Counter(), Card(torch.device("meta"), 90, 132)
        self.card.launch = lambda kernel, *_, **__: self.counts.update([kernel.__name__])

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("rows", "tokens", "format"), [(1, 1, None), (2, 4, None), (1, 1, "q8_0")])
def test_a_layer_is_nine_launches_or_ten(family, rows, tokens, format):
    def launches(layers):
        changes = {"num_hidden_layers": layers, "intermediate_size": 96}
        changes |= {} if family == "llama" else {"sliding_window": 512}
        changes |= {"layer_types": None} if family == "gemma2" else {}
        config = AutoConfig.from_pretrained(tiny.checkpoint(family), **changes)
        model = AutoModelForCausalLM.from_config(config, device="meta", dtype="bfloat16").eval()
        if format:
            rehearsal.give_random_blocks(model, lambda _: FORMATS[format])
        with Counting() as counting:
            rehearsal.rehearse(model, counting.card, rows, tokens)
        return Counter({name: n for name, n in counting.counts.items() if "zeros" not in name})  # those make the cache

    per_layer = launches(2) - launches(1)
    assert per_layer == LAYER | ({"gate": 1} if family == "phi3" else {})  # its gates and values are one product


@runners.only(ON_TRITON)
def test_a_fused_graph_generates_the_references_logits(runner, family):
    model, rows = runner.load(family), [tiny.tokens(5), tiny.tokens(2, seed=1)]
    ids, mask = tiny.pad(rows, "left", device=runner.device)
    with graph_double.installed(fuses=True) if runner.device == "cpu" else contextlib.nullcontext():
        out = model.generate(
            ids, attention_mask=mask, max_new_tokens=5, return_dict_in_generate=True, output_logits=True
        )
    verdicts = card_of(model.device).verdicts
    assert any("product for several" in kind for kind in verdicts) and not any(verdicts.values())
    for row, new, logits in zip(rows, out.sequences[:, -5:-1].tolist(), torch.stack(out.logits, 1), strict=True):
        runner.assert_close(logits, tiny.reference(family, row + new)[-5:])


@runners.only(ON_TRITON)
def test_a_lora_is_replayed_between_the_fused_kernels(runner):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, target_modules=["k_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(runner.load("llama", num_hidden_layers=1), lora).eval()
    call = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    with graph_double.installed(fuses=True) if runner.device == "cpu" else contextlib.nullcontext():
        out = model.generate(runner.tensor([tiny.tokens(3)]), **call)
    assert any("product" in kind for kind in card_of(model.device).verdicts)
    with torch.no_grad():
        runner.assert_close(torch.cat(out.logits), model(out.sequences[:, :-1]).logits[0, -4:])


@runners.only(ON_TRITON[1:])
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_a_quantised_graph_matches_the_expanded_weights(runner, format):
    folder, prompt = tiny.checkpoint("llama", intermediate_size=96, num_hidden_layers=1), tiny.tokens(70)
    options = {"attn_implementation": runners.TRITON, "dtype": runner.dtype, "device": runner.device}
    model = AutoModelForCausalLM.from_pretrained(folder, quantize=format, **options)
    expanded = copy.deepcopy(tiny.oracle("llama", intermediate_size=96, num_hidden_layers=1))
    expanded.load_state_dict({name: (1 * weight).float().cpu() for name, weight in model.state_dict().items()})
    out = model.generate(runner.tensor([prompt]), max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    assert any(f"{format} product" in kind for kind in card_of(model.device).verdicts)
    runner.assert_close(torch.cat(out.logits), expanded(out.sequences[:, :-1].cpu()).logits[0, -4:])
