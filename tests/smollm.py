"""The one real checkpoint that the tests use. A test that needs it is marked `smollm`, and skips without it."""

import functools
import os

import huggingface_hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def is_available():
    """Asks the hub once. If it doesn't answer, the client goes offline, so that no later call waits for its retries."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(NAME, "config.json"), timeout=10)
    except Exception:  # the client's network errors come from a different package in each of its major versions
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        os.environ["HF_HUB_OFFLINE"] = "1"  # for the commands that tests start
        return isinstance(huggingface_hub.try_to_load_from_cache(NAME, "model.safetensors"), str)
    return True
