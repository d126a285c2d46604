"""The only part of decoding that needs a GPU."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class CudaGraph:
    """Runs `step` once, by capturing and replaying it. `replay()` refills `output`."""

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        with (
            _capturing,
            torch.cuda.device(device),
            torch.cuda.stream(stream),  # restores the caller's stream, which a failed capture would not
            torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"),  # other threads go on
        ):
            self.output = step()
        self.replay()

    def replay(self) -> None:
        self.graph.replay()
