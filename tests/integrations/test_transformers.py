"""transformers' own helpers, used with these models."""

import transformers

from fa_models import AutoModelForCausalLM
from tests import tiny
from tests.text import vocabularies


def test_transformers_tokenizer_streamer_processors_and_criteria(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabularies.save(tmp_path, vocabularies.byte_level()))
    folder = tiny.checkpoint("llama", vocab_size=len(tokenizer))
    inputs, results = tokenizer("a b", return_tensors="pt"), []
    for library in (AutoModelForCausalLM, transformers.AutoModelForCausalLM):
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=5)
        ids = library.from_pretrained(folder).generate(
            **inputs,
            max_new_tokens=20,
            tokenizer=tokenizer,
            stop_strings=["never written"],
            streamer=streamer,
            logits_processor=transformers.LogitsProcessorList(
                [transformers.SequenceBiasLogitsProcessor([[[70], 4.0]])]
            ),
            stopping_criteria=transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(12)]),
        )
        results.append((ids[0].tolist(), "".join(streamer)))
    assert results[0] == results[1]
    assert len(results[0][0]) == 12
    assert 70 in results[0][0]
