"""Times the public `generate` of a PyTorch model, the same way for this library and for transformers."""

import time
from typing import Any

import torch


class StepClock:
    """A stopping criterion that stops nothing and notes when each step ends."""

    def __init__(self, batch: int) -> None:
        self.finished = torch.zeros(batch, dtype=torch.bool)
        self.times: list[float] = []

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return self.finished


class TorchEngine:
    def __init__(self, model: Any, description: str, **generate_options: Any) -> None:
        self.model = model
        self.description = description
        self.generate_options = generate_options

    def generate(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        input_ids = torch.tensor(prompts, device=self.model.device)
        if not input_ids.is_cpu:
            # Watching the steps would make the host wait for each one, so the first token gets a call of its own.
            return self.time_call(input_ids, 1), self.time_call(input_ids, new_tokens)
        clock = StepClock(len(prompts))
        start = time.perf_counter()
        self.time_call(input_ids, new_tokens, stopping_criteria=[clock])
        return clock.times[0] - start, clock.times[new_tokens - 1] - start

    def time_call(self, input_ids: torch.Tensor, new_tokens: int, **options: Any) -> float:
        start = time.perf_counter()
        sequences = self.model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=False,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            **self.generate_options,
            **options,
        ).cpu()  # waits for the device
        if sequences.shape[1] != input_ids.shape[1] + new_tokens:
            raise RuntimeError(f"generate gave {sequences.shape[1] - input_ids.shape[1]} of {new_tokens} tokens.")
        return time.perf_counter() - start

    def peak_device_bytes(self) -> int | None:
        return None if self.model.device.type == "cpu" else torch.accelerator.max_memory_allocated(self.model.device)
