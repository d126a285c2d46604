"""Records a step as a CUDA graph, with this project's Triton kernels wherever they can run."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..kernels.gpu import card
from ..support import torch_internals


class CudaGraph:
    """Captures `step`, which can be run any number of times with the same effect. `replay()` refills `output`.

    A step that runs code from `torch.compile` needs `fuses=False`: its kernels would not wait for ours.
    """

    def __init__(self, step: Callable[[], Tensor], device: torch.device, fuses: bool = True) -> None:
        if fuses and card.obstacle(device) is None:
            from ..kernels.gpu.fusion import Fuser

            step = functools.partial(Fuser(card.card_of(device)).run, step)
        step()  # kernels are compiled and probed, and libraries set themselves up, none of which can be captured
        try:
            self._capture(step, device)
        except torch.OutOfMemoryError:  # during a capture, torch can't give back the memory that it has cached
            torch.cuda.empty_cache()
            self._capture(step, device)
        self.replay()

    def _capture(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), _capturing(self.graph, device):
            self.output = step()

    def replay(self) -> None:
        self.graph.replay()


@functools.cache
def _stream_and_pool(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Where every capture on a GPU runs, and memory for nothing but that stream's cuBLAS workspaces.

    A graph points into the workspace, which torch frees whenever anyone clears them. Freed into this pool, it stays.
    """
    return torch.cuda.Stream(device, priority=-1), torch.cuda.MemPool()  # torch hands out these streams least often


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Keeps a capture and the rest of the process from spoiling each other, even if it fails."""
    stream, workspaces = _stream_and_pool(device)
    with torch.cuda.stream(stream), ExitStack() as afterwards:
        square, product = torch.ones(2, 16, 16, dtype=torch.float16, device=device)
        with torch.cuda.use_mem_pool(workspaces):  # cuBLAS and cuBLASLt each take theirs now, if they have none
            torch.mm(square, square, out=product)
            torch.addmm(square[0], square, square, out=product)
        if gc.isenabled():  # destroying another graph would invalidate the capture
            gc.disable()
            afterwards.callback(gc.enable)
        pool = torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads go on
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:  # torch 2.11 then leaves its allocator and its generator marked as capturing
                graph.reset()
                torch_internals.abandon_capture_pool(stream.device.index, pool)
                generator = torch.cuda.default_generators[stream.device.index]
                generator.graphsafe_set_state(generator.clone_state())
                raise
