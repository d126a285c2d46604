"""lm-evaluation-harness scores a model through the server as it does in its own process."""

import pytest
import transformers

from .servers import NAME

pytestmark = pytest.mark.slow


def test_scores_equal_those_in_process(served, checkpoint, expected, monkeypatch):
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    questions = ["the cat sat on the", "hello", "one two", "a b c", "né là", "hello there, user", "three", "the mat"]
    # Half of the targets are the model's own answers, so that no score is 0 or 1.
    rows = [
        {"question": q, "target": expected(q, 2, add_special_tokens=False) if i % 2 else " mat"}
        for i, q in enumerate(questions)
    ]
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "target",
        "target_delimiter": "",
    }
    choices = {"doc_to_choice": [" cat", " world", " three"], "doc_to_target": lambda row: len(row["question"]) % 3}
    generation = {"generation_kwargs": {"until": ["\n", "q"], "max_gen_toks": 2, "do_sample": False}}
    tasks = [
        common | {"task": "choose", "output_type": "multiple_choice"} | choices,
        common | {"task": "score", "output_type": "loglikelihood"},
        common | {"task": "perplexity", "output_type": "loglikelihood_rolling", "doc_to_target": "question"},
        common | {"task": "write", "output_type": "generate_until"} | generation,
    ]

    def scores(model):
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        results = lm_eval.simple_evaluate(model, tasks=[dict(task) for task in tasks], **options)["results"]
        return {(task, k): v for task, row in results.items() for k, v in row.items() if isinstance(v, float)}

    remote = LocalCompletionsAPI(
        f"{served.url}/completions", "huggingface", model=NAME, tokenizer=str(checkpoint), batch_size=4
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    in_process = scores(
        HFLM(model, tokenizer=str(checkpoint), add_bos_token=False, prefix_token_id=remote.prefix_token_id)
    )
    print(in_process)
    assert len(in_process) >= 7 and 0 < in_process["score", "acc,none"] < 1
    assert scores(remote) == pytest.approx(in_process, rel=1e-4)
