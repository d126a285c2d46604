import subprocess
import sys

from tests import tiny

GENERATE = """
import sys, torch, fa_models
model = fa_models.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(torch.tensor([[1, 2]]), max_new_tokens=5)
print("torch._dynamo" in sys.modules)
"""


def test_generating_on_a_cpu_does_not_import_torchs_compiler():
    """That would add seconds to the first answer, and 150 MB to the process."""
    assert subprocess.check_output([sys.executable, "-c", GENERATE, tiny.checkpoint("gemma2")], text=True) == "False\n"
