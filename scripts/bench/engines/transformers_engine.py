"""transformers, with a dynamic cache, a static one, or a static one and a compiled decode step."""

from typing import Any

import torch
import transformers

from . import Engine, Job
from .torch_engine import TorchEngine


def load(job: Job) -> Engine:
    torch.set_num_threads(job.threads)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(job.weights, dtype=getattr(torch, job.dtype))
    options: dict[str, Any] = {"cache_implementation": "dynamic"}
    if job.setting != "dynamic":
        # With the cache's size fixed, the step that the short warm-up compiles is the step that is timed.
        options = {"cache_implementation": "static", "max_cache_len": job.row_length, "disable_compile": True}
    if job.setting == "compiled":
        compile_config = transformers.CompileConfig()
        compile_config._compile_all_devices = True  # or a CPU is left uncompiled
        options.update(compile_config=compile_config, disable_compile=False)
    description = f"{transformers.__version__}, {model.config._attn_implementation}"
    return TorchEngine(model.to(job.device), description, **options)
