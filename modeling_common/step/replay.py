"""Runs decode steps, by recording one and replaying it where that is safe: a CUDA graph, or a tape on a CPU."""

import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ..backends.interface import AttentionSpec
from ..kernels.cpu.tape import Tape
from ..padded.cache import StaticCache
from ..support.value_checks import prechecked
from ..weights import stored_tensors
from .cuda_graph import CudaGraph
from .plain import has_own_forward, is_intercepted, is_plain

if TYPE_CHECKING:
    from ..causal_lm import CausalLM


class Recording(Protocol):
    output: Tensor

    def replay(self) -> None: ...


@dataclass(frozen=True)
class Recorder:
    record: Callable[[Callable[[], Tensor], torch.device], Recording]  # it also runs the step, once
    # A CUDA graph: it needs a plain run first, is worth keeping between calls, and runs ahead of the host.
    is_graph: bool


CUDA_GRAPH = Recorder(CudaGraph, is_graph=True)
CPU_TAPE = Recorder(lambda step, _: Tape(step), is_graph=False)

# torch allows one capture at a time. Overlapping tapes would leave a global flag set, and torch.compile switched off.
_one_recording = threading.Lock()


def recorder_for(model: "CausalLM", compiles: bool) -> Recorder | None:
    if model.device.type == "cuda":
        return CUDA_GRAPH
    # The other CPU backends are quicker unrecorded, where they can look how much of the cache is filled.
    return CPU_TAPE if model.attention_kernel.startswith("flash_cpu") and not compiles else None


@dataclass
class Kept:
    """Recorded steps, and the cache that `generate` made for them. It must not refer to the model."""

    signature: Any = None  # everything that the recordings took for fixed
    recordings: dict[int, tuple[Tensor, Recording] | None] = field(default_factory=dict)  # by width; None: warmed up
    cache: StaticCache | None = None
    has_failed: bool = False


# Beside the models and not on them, so that they can be copied and pickled.
_kept: "weakref.WeakKeyDictionary[CausalLM, Kept]" = weakref.WeakKeyDictionary()


def release(model: "CausalLM") -> None:
    _kept.pop(model, None)


@functools.cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(forward, fullgraph=True)


def _constants(model: "CausalLM") -> Any:
    """What a graph takes for fixed in a model. Weights' values are not: they are read at each replay."""
    tensors = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in stored_tensors(model)]
    modules = [
        (type(module), [value for value in vars(module).values() if isinstance(value, float | str | AttentionSpec)])
        for module in model.modules()
    ]
    return tensors, modules, model.attention_kernel, model.config.to_dict()


class Stepper:
    """The decode steps of one `generate`."""

    def __init__(self, model: "CausalLM", compiles: bool) -> None:
        self.model = model
        self.kept = _kept.pop(model, Kept())  # taken, so that another thread's call makes its own
        self.call: Callable[..., Any] = model
        if compiles and not is_intercepted(model):  # compiled code would miss a hook that was added after it
            self.call = functools.partial(_compiled(type(model).__call__), model)
        self.is_compiled = compiles or not has_own_forward(model)  # a replaced forward is usually a compiled one
        is_watched = torch._C._len_torch_dispatch_stack() > 0
        self.recorder = recorder_for(model, compiles) if is_plain(model) and not is_watched else None
        self._model_signature = (_constants(model), compiles) if self.uses_graph else None
        # A recording holds addresses. They must stay valid even if a callback or a thread re-points a weight.
        self._weights = [weight.untyped_storage() for weight in stored_tensors(model)] if self.recorder else []

    @property
    def uses_graph(self) -> bool:
        return self.recorder is not None and self.recorder.is_graph

    def compiling(self) -> AbstractContextManager[Any]:
        """Each batch and cache size has graphs of its own, and at torch's limit of 8 a full graph would raise."""
        if not self.is_compiled or "torch._dynamo" not in sys.modules:
            return nullcontext()
        config = torch._dynamo.config
        return config.patch(recompile_limit=max(config.recompile_limit, config.accumulated_recompile_limit))

    def bind(self, cache: StaticCache, batch: int) -> None:
        """Call it before stepping, and again if the batch or the cache's buffers change."""
        signature = self._model_signature, batch, [(buffer.data_ptr(), buffer.shape) for buffer in cache.buffers()]
        if self.kept.signature != signature:
            self.kept.signature, self.kept.recordings = signature, {}
        self.cache = cache

    def keep(self, cache: StaticCache | None) -> None:
        """Leaves the graph, and `cache` if no one else has it, for the next call."""
        if self.uses_graph or self.is_compiled:
            self.kept.cache = cache
            _kept[self.model] = self.kept

    def step(self, tokens: Tensor) -> Tensor:
        """Logits for (batch, width) tokens. They may be overwritten by the next step."""
        if self.recorder is None or self.kept.has_failed:
            return self._forward(_copy(tokens))
        width, recordings = tokens.shape[1], self.kept.recordings
        with self.cache.changing():
            if (recorded := recordings.get(width)) is not None:
                inputs, recording = recorded
                inputs.copy_(tokens)
                recording.replay()
                return recording.output
            with prechecked():
                if self.recorder.is_graph and width not in recordings:
                    recordings[width] = None
                    return self._forward(_copy(tokens))
                return self._record(self.recorder, tokens)

    def _record(self, recorder: Recorder, tokens: Tensor) -> Tensor:
        inputs = _copy(tokens)
        try:
            with _one_recording:
                recording = recorder.record(lambda: self._forward(inputs), inputs.device)
        except RuntimeError as error:  # a step commits to the cache last, so it can simply be run again
            self.kept.has_failed = True
            warnings.warn(
                f"The decode step could not be captured, and runs more slowly uncaptured: {error}", stacklevel=2
            )
            return self._forward(inputs)
        self.kept.recordings[tokens.shape[1]] = inputs, recording
        return recording.output

    def _forward(self, tokens: Tensor) -> Tensor:
        return self.call(input_ids=tokens, past_key_values=self.cache).logits


def _copy(tokens: Tensor) -> Tensor:
    """With the same strides at every step, which compiled code checks."""
    return tokens.clone(memory_format=torch.contiguous_format)
