"""From a traced program to an ExecuTorch one that runs on XNNPACK."""

import warnings
from typing import Any

import torch

from .program import ModelWithCache

DELEGATED = ("linear.default", "choose_qparams_affine.default", "quantize_affine.default", "dequantize_affine.default")


def lower(module: ModelWithCache) -> Any:
    """Returns an `ExecutorchProgramManager`."""
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    # The runner takes a file with a chunk shorter than its context for a sliding window, and decodes past its end.
    metadata = runner_metadata(module)
    if metadata["get_max_seq_len"] < module.cache.capacity:
        module.token_past_the_end = metadata["get_eos_ids"][0]

    # Only linear layers go to XNNPACK. Handing it the rest slows lowering down, and it takes the tanh GELU for erf's.
    delegated = [config for config in ALL_PARTITIONER_CONFIGS if config.target_name in DELEGATED]
    edge = to_edge_transform_and_lower(
        module.trace(),
        partitioner=[XnnpackPartitioner(delegated)],
        constant_methods=metadata,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    config = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass(["cache_length"])],
        run_reinplace_pass=True,  # or each step would copy the whole cache, twice
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # the cache needs no initial values
        return edge.to_executorch(config)


def runner_metadata(module: ModelWithCache) -> dict[str, Any]:
    """The methods that ExecuTorch's LLM runner calls. It takes ids that are left out from its tokenizer."""
    settings = module.model.generation_config
    has_eos, capacity = settings.eos_token_id not in (None, []), module.cache.capacity
    # Only an EOS id can stop a runner that splits prompts. One that feeds single tokens stops at the cache's end.
    takes_chunks = module.max_chunk_len > 1 and (has_eos or module.max_chunk_len == capacity)
    metadata: dict[str, Any] = {
        "get_max_seq_len": module.max_chunk_len if takes_chunks else capacity,
        "get_max_context_len": capacity,
        "get_vocab_size": module.model.config.vocab_size,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": False,
        "enable_dynamic_shape": takes_chunks,
    }
    if settings.bos_token_id is not None:
        metadata["get_bos_id"] = settings.bos_token_id
    if has_eos:
        metadata["get_eos_ids"] = torch.tensor(settings.eos_token_id).flatten().tolist()
    return metadata
