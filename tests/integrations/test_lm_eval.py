"""lm-evaluation-harness scores this library's model as it scores transformers'."""

import huggingface_hub
import pytest
import torch
import transformers

import fa_models
from tests import smollm

lm_eval, datasets = map(pytest.importorskip, ("lm_eval", "datasets"))

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a kind of fish"], "answer": 0},
    {"question": "Ice is frozen", "choices": ["granite", "water"], "answer": 1},
    {"question": "One, two, three,", "choices": ["four", "seven"], "answer": 1},
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
    "loglikelihood_rolling": {"doc_to_target": "question"},
    "generate_until": {
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4},
    },
}


def evaluate(library):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = library.AutoModelForCausalLM.from_pretrained(smollm.NAME, dtype=torch.float32)
    rows = {"test": datasets.Dataset.from_list(QUESTIONS)}
    common = {"custom_dataset": lambda **_: rows, "test_split": "test", "doc_to_text": "question"}
    tasks = [{"task": kind, "output_type": kind, **common, **settings} for kind, settings in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(HFLM(model, batch_size=2), tasks=tasks, task_manager=manager, bootstrap_iters=0)


@pytest.mark.slow
@pytest.mark.smollm
def test_the_scores_and_each_answer_are_transformers(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    ours, theirs = evaluate(fa_models), evaluate(transformers)
    assert 0 < ours["results"]["multiple_choice"]["acc,none"] < 1
    for kind in TASKS:
        scores = {name: score for name, score in theirs["results"][kind].items() if isinstance(score, float)}
        assert scores and {name: ours["results"][kind][name] for name in scores} == pytest.approx(scores, rel=1e-4)
        answers, expected = ([row["filtered_resps"] for row in each["samples"][kind]] for each in (ours, theirs))
        if kind == "generate_until":
            assert answers == expected
        else:
            torch.testing.assert_close(answers, expected, atol=1e-3, rtol=0)
