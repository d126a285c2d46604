"""The package's exports load at their first use, and behave as if they had always been there."""

import subprocess
import sys

FIRST_USES = """
import importlib, pickle, sys

def fresh():
    sys.modules.pop("fa_models", None)
    torch = sys.modules.pop("torch", None)
    package = importlib.import_module("fa_models")
    sys.modules.update({"torch": torch} if torch else {})
    assert "Engine" not in vars(package)
    return package

package = fresh()
assert not hasattr(package, "__wrapped__") and "torch" not in sys.modules
assert package.llama.LlamaConfig is package.LlamaConfig
assert package.cache_utils.StaticCache and package.modeling_common.layers and callable(package.export)
config = package.LlamaConfig(vocab_size=7)
assert pickle.loads(pickle.dumps(config)).vocab_size == 7

assert set(package.__all__) <= set(dir(fresh()))
assert not hasattr(fresh(), "BertModel")
fresh()
names = {}
exec("from fa_models import *", names)
assert names.keys() - {"__builtins__"} == set(package.__all__) > {"Engine", "pipeline"}

del sys.modules["fa_models"]
assert "Engine" in vars(importlib.import_module("fa_models"))  # after torch, nothing waits
"""


def test_each_first_use_finds_the_exports():
    subprocess.run([sys.executable, "-c", FIRST_USES], check=True)
