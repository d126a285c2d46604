import json
import runpy
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fa_models import AutoConfig, AutoModelForCausalLM
from fa_models.scripts.bench import machine
from fa_models.scripts.bench.engines import Job
from fa_models.scripts.bench.interleaving import run_in_turns
from fa_models.scripts.main import main


@pytest.fixture
def bench(config_file, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "BUFFER_BYTES", 1 << 22)

    def run(*engines):
        flags = ["--workloads", "2x9", "--new-tokens", "4", "--repeats", "2", "--threads", "1", "--device", "cpu"]
        output = tmp_path / "results.json"
        assert main(["bench", str(config_file()), *flags, "--json", str(output), "--engines", *engines]) == 0
        return json.loads(output.read_text())

    return run


def test_a_config_alone_gives_a_table_a_json_file_and_a_chart(bench, capsys):
    report = bench("fa_models:sdpa", "transformers:static")
    ours, peer = report["workloads"][0]["results"]
    assert report["random_weights"]
    assert "sdpa" in ours["description"]
    assert [len(result["metrics"]["decode"]["samples"]) for result in (ours, peer)] == [2, 2]
    ratio = ours["metrics"]["decode"]["median"] / peer["metrics"]["decode"]["median"]
    assert ours["ratios"]["transformers"]["decode"] == {"ratio": ratio, "against": "static"}

    printed = capsys.readouterr()
    assert f"{ratio:.2f}x" in printed.out
    turns = [line.split()[1] for line in printed.err.splitlines() if line.startswith("2x9")]
    assert turns == ["fa_models:sdpa", "transformers:static"] * 2

    draw = runpy.run_path(Path(__file__).parents[3] / "benchmarks" / "chart.py")["draw"]
    widths = [float(bar.get("width")) for bar in ElementTree.fromstring(draw(report)).findall("{*}rect")]
    assert widths[1] == pytest.approx(widths[0] / ratio, rel=0.05, abs=0.5)


def test_llama_cpp_is_not_charged_for_torch(bench):
    pytest.importorskip("llama_cpp")
    pytest.importorskip("gguf")
    ours, peer = bench("fa_models:eager", "llama.cpp:plain-f32-512")["workloads"][0]["results"]
    assert peer["metrics"]["peak_memory"]["median"] < ours["metrics"]["peak_memory"]["median"] / 2


def test_a_failing_engine_is_named_and_the_budget_ends_the_repeats(config_file, tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config_file())).save_pretrained(tmp_path / "model")
    job = Job("fa_models", "eager", str(tmp_path / "model"), "float32", "cpu", 1, [[3, 4]], 2)
    failed, finished = run_in_turns(
        [replace(job, setting="unheard_of"), job], 5, budget=1e-9, between_rounds=lambda: None
    )
    assert "unheard_of" in failed["error"]
    assert not failed["metrics"]
    assert len(finished["metrics"]["decode"]["samples"]) == 1


@pytest.mark.parametrize(
    "flag, value", [("--workloads", "0x8"), ("--engines", "vllm"), ("--engines", "fa_models:sdap")]
)
def test_a_bad_flag_is_named(flag, value, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "MODEL", flag, value])
    assert repr(value.rpartition(":")[2]) in capsys.readouterr().err
