"""Llama, Mistral, Phi-3 and Gemma-2, with a static KV cache on FlashAttention-2, SDPA and eager attention."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Importing torch takes seconds, which `fa-models --help` must not wait for, so the exports load at their first use.
# Where torch is there already they load now: that registers what `torch.load` and `torch.export.load` may need.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            _load_exports()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load_exports()
        return sorted(globals())

    def _load_exports() -> None:
        api = importlib.import_module(".api", __name__)
        for name in ("__all__", *api.__all__):
            globals().setdefault(name, getattr(api, name))

    if "torch" in sys.modules:
        _load_exports()
else:
    from .api import *  # noqa: F403
