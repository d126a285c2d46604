"""The only part of decoding that needs a GPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..support import torch_internals


class CudaGraph:
    """Runs `step` once, by capturing and replaying it. `replay()` refills `output`."""

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        with (
            torch.cuda.device(device),
            _isolated(stream.device.index),
            torch.cuda.stream(stream),  # restores the caller's stream, which a failed capture would not
            torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"),  # other threads go on
        ):
            self.output = step()
        self.replay()

    def replay(self) -> None:
        self.graph.replay()


@contextmanager
def _isolated(gpu: int) -> Iterator[None]:
    """Keeps a capture and the rest of the process from spoiling each other."""
    with ExitStack() as afterwards:
        if gc.isenabled():  # destroying another graph would invalidate the capture
            gc.disable()
            afterwards.callback(gc.enable)
        # cuBLAS keeps a workspace for each stream. This graph must get one in its own memory, and share it with none.
        torch_internals.clear_cublas_workspaces()
        afterwards.callback(torch_internals.clear_cublas_workspaces)
        try:
            yield
        except RuntimeError:  # torch 2.11 leaves the generator marked as capturing, and sampling would then raise
            generator = torch.cuda.default_generators[gpu]
            generator.graphsafe_set_state(generator.clone_state())
            raise
