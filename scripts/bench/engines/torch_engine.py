"""Times the public `generate` of a PyTorch model, the same way for this library and for transformers."""

import time
from typing import Any

import torch


class StepClock:
    """A stopping criterion that stops nothing and notes when each step ends.

    On an accelerator the notes are events in its queue, so the host never waits for one.
    """

    def __init__(self, batch: int, device: torch.device) -> None:
        self.device = device
        self.finished = torch.zeros(batch, dtype=torch.bool, device=device)
        self.marks: list[Any] = []

    def mark(self) -> None:
        if self.device.type == "cpu":
            self.marks.append(time.perf_counter())
        else:
            self.marks.append(torch.Event(self.device, enable_timing=True))
            self.marks[-1].record(torch.accelerator.current_stream(self.device))

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.mark()
        return self.finished

    def seconds(self) -> list[float]:
        """From the first mark to each later one."""
        start, *steps = self.marks
        if self.device.type == "cpu":
            return [step - start for step in steps]
        torch.accelerator.synchronize(self.device)
        return [start.elapsed_time(step) / 1000 for step in steps]


class TorchEngine:
    def __init__(self, model: Any, description: str, **generate_options: Any) -> None:
        self.model = model
        self.description = description
        self.generate_options = generate_options

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        input_ids = torch.tensor(prompts, device=self.model.device)
        attention_mask = torch.ones_like(input_ids)
        clock = StepClock(len(prompts), input_ids.device)
        clock.mark()
        self.model.generate(
            input_ids,
            attention_mask=attention_mask,
            do_sample=False,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            stopping_criteria=[clock],
            **self.generate_options,
        )
        return clock.seconds()[:new_tokens]  # a loop that runs ahead of the device may take a step too many

    def peak_device_bytes(self) -> int | None:
        return None if self.model.device.type == "cpu" else torch.accelerator.max_memory_allocated(self.model.device)
