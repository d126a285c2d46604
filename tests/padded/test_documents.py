"""Packed documents: each attends only to itself."""

import pytest
import torch

from tests import runners, tiny
from tests.training.checks import assert_same_gradients, both

LENGTHS = [[7, 1, 5, 2, 3], [1, 17]]
DOCUMENTS = [[tiny.tokens(length, seed=length) for length in row] for row in LENGTHS]
IDS = torch.tensor([[token for document in row for token in document] for row in DOCUMENTS])
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
BOUNDS = torch.tensor([0, 7, 8, 13, 15, 18, 19, 36, 36], dtype=torch.int32)
OWNERS = (POSITIONS == 0).flatten().cumsum(0).view(2, -1)


def each_alone(family, **overrides):
    rows = [[tiny.reference(family, document, **overrides) for document in row] for row in DOCUMENTS]
    return torch.stack([torch.cat(row) for row in rows])


def test_each_document_gets_the_logits_that_it_has_alone(runner, family):
    logits = runner.load(family)(IDS.to(runner.device), position_ids=POSITIONS).logits
    runner.assert_close(logits, each_alone(family))


def test_each_document_chooses_its_own_longrope_table():
    logits = runners.CPU[0].load("phi3", **tiny.LONGROPE)(IDS, position_ids=POSITIONS).logits
    runners.CPU[0].assert_close(logits, each_alone("phi3", **tiny.LONGROPE))


def test_the_gradients_are_transformers(family):
    ours, theirs = both(family)
    ours.gradient_checkpointing_enable()
    described = {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS, "max_length_q": 17, "seq_idx": OWNERS}
    labels = IDS.masked_fill(POSITIONS == 0, -100)
    assert_same_gradients(
        ours, theirs, input_ids=IDS, position_ids=POSITIONS, labels=labels, use_cache=False, **described
    )


@pytest.mark.parametrize("use_cache", [None, False])
def test_a_gap_in_the_positions_splits_a_row_where_transformers_does(use_cache):
    inputs = {"position_ids": torch.arange(18)[None] * 4 // 3, "use_cache": use_cache}
    runners.CPU[0].assert_close(tiny.load()(IDS, **inputs).logits, tiny.oracle("llama")(IDS, **inputs).logits)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cu_seq_lens_q": BOUNDS, "position_ids": None}, "cu_seq_lens_q marks other"),
        ({"cu_seq_lens_k": BOUNDS, "attention_mask": torch.ones_like(IDS)}, "cu_seq_lens_k marks other"),
        ({"seq_idx": OWNERS, "use_cache": True}, "seq_idx marks other"),
        ({"seq_idx": OWNERS.flip(0)}, "seq_idx marks other"),
        ({"output_attentions": True}, "output_attentions for packed"),
    ],
)
def test_what_would_mix_documents_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        tiny.load(attn_implementation="eager")(IDS, **{"position_ids": POSITIONS, **options})


@pytest.mark.slow
def test_a_graph_never_mixes_documents():
    model = torch.compile(runners.CPU[1].load("llama"), backend="eager")
    assert model(IDS, position_ids=POSITIONS).logits.isnan().all()
    assert not model(IDS, position_ids=torch.arange(18)[None]).logits.isnan().any()
    with pytest.raises(ValueError, match="Compiling a call with packed documents"):
        model(IDS, position_ids=POSITIONS, seq_idx=OWNERS)
