"""`make gpu-check` keeps to its time, and its report has what every part printed."""

import runpy
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[2]
gpu_check = SimpleNamespace(**runpy.run_path(str(ROOT / ".ci" / "gpu_check.py")))


def test_the_limits_add_up_to_less_than_eight_minutes():
    assert sum(part.seconds + gpu_check.GRACE_SECONDS for part in gpu_check.parts([])) < 8 * 60


def test_every_test_file_is_collected_once():
    (tests,) = (part for part in gpu_check.parts([]) if part.name == "tests")
    paths = [ROOT / argument for argument in tests.arguments if argument.startswith("tests/")]
    assert all(path.exists() for path in paths)
    assert all(sum(map(file.is_relative_to, paths)) == 1 for file in ROOT.glob("tests/**/test_*.py"))


def test_a_part_that_fails_or_hangs_is_reported_and_the_next_one_runs(tmp_path):
    locate = "import importlib.util as u, os; print(os.path.realpath(u.find_spec('fa_models').origin))"
    parts = [
        gpu_check.Part("fails", 600, ["-c", "raise SystemExit('no such kernel')"]),
        gpu_check.Part("hangs", 0.2, ["-c", "import time; time.sleep(600)"]),
        gpu_check.Part("passes", 600, ["-c", locate]),
    ]
    assert not gpu_check.check(tmp_path / "report", parts)
    report = (tmp_path / "report").read_text()
    for text in ("\ntorch 2.", "\nno such kernel\n", "fails: failed with status 1", "hangs: ran out", "passes: passed"):
        assert text in report
    assert f"\n{ROOT / 'models' / '__init__.py'}\n" in report
    assert gpu_check.check(tmp_path / "report", parts[2:])
