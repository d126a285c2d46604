"""The model's own log probabilities of a run of tokens, and of the likeliest tokens in their places."""

from torch import Tensor

from ..support.transfer import to_device


class Logprobs:
    """Keeps a few numbers for each token, never its logits, and leaves them on the device until they are read."""

    def __init__(self, top: int) -> None:
        self.top = top
        self.chunks: list[tuple[Tensor, Tensor, Tensor]] = []  # (tokens,), then the best values and ids, (tokens, top)

    def add(self, tokens: list[int], logits: Tensor) -> None:
        """One token for each row of `logits`."""
        logprobs = logits.float().log_softmax(-1)
        best, ids = logprobs.topk(min(self.top, logits.shape[1]))
        self.chunks.append((logprobs.gather(1, to_device(tokens, logits.device)[:, None])[:, 0], best, ids))

    def move_to(self, values: list[float], tops: list[dict[int, float]]) -> None:
        for own, best, ids in self.chunks:
            values += own.tolist()
            if self.top:
                tops += [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), best.tolist(), strict=True)]
        self.chunks = []
