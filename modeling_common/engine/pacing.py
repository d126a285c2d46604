"""How many guesses a draft makes in a step: as many as pay for their time, by what has been measured so far."""

import math
from collections import deque
from dataclasses import dataclass, field

SAMPLES, FEWEST_SAMPLES = 5, 3  # a width's first steps are audited or recorded, which is slow
ROUNDS_BETWEEN_RESETS = 400  # so that one bad spell of the machine is not believed for ever
UNTRIED_WIDTH, UNTRIED_DRAFT = 1.03, 0.1  # hopeful costs: over the last width's, and as a part of the target's step


class StepTimes:
    """Seconds for a step of the draft, and for the target's with each number of guesses, at one size of batch."""

    def __init__(self) -> None:
        self.rounds, self.samples = 0, dict[int | None, deque[float]]()

    def add(self, guesses: int | None, seconds: float) -> None:
        """With None it is a step of the draft."""
        self.rounds += guesses is not None
        if self.rounds % ROUNDS_BETWEEN_RESETS == 0:
            self.samples.clear()
        self.samples.setdefault(guesses, deque(maxlen=SAMPLES)).append(seconds)

    def of_target(self, most_guesses: int) -> list[float]:
        """By the number of guesses, as far as one past those that are known. Noise only ever adds time."""
        costs: list[float] = []
        while len(costs) <= most_guesses and (known := self._known(len(costs))) is not None:
            costs.append(known)
        return (costs + [cost * UNTRIED_WIDTH for cost in costs[-1:]])[: most_guesses + 1]

    def of_draft(self, plain_step: float) -> float:
        return self._known(None) or plain_step * UNTRIED_DRAFT

    def _known(self, guesses: int | None) -> float | None:
        samples = self.samples.get(guesses, ())
        return min(samples) if len(samples) >= FEWEST_SAMPLES else None


@dataclass
class Record:
    """How good the draft has been for one sequence: its hits, over the hits that its confidence promised."""

    PRIOR, FADE_BY_GUESS, FADE_BY_TOKEN = 2.0, 0.97, 0.995  # fading by the token makes an idle draft try again

    hits: float = 0
    promised: float = 0
    usual_promise: float = 0.7
    position: int = 0  # of the first of the guesses that wait to be judged
    pending: list[tuple[int, float]] = field(default_factory=list)  # each with its confidence

    def chance(self, confidence: float | None) -> float:
        """That a guess is right if those before it are. None stands for a guess that has yet to be made."""
        promise = self.usual_promise if confidence is None else _promise(confidence)
        return min(0.99, promise * (self.hits + self.PRIOR) / (self.promised + self.PRIOR))

    def judge(self, tokens: list[int]) -> None:
        """Compares the last guesses with how the sequence went on."""
        self._fade(self.FADE_BY_TOKEN ** (len(tokens) - self.position))
        for (guess, confidence), token in zip(self.pending, tokens[self.position :], strict=False):
            self._fade(self.FADE_BY_GUESS)
            self.hits, self.promised = self.hits + (guess == token), self.promised + _promise(confidence)
            self.usual_promise += 0.1 * (_promise(confidence) - self.usual_promise)
            if guess != token:
                break
        self.position, self.pending = len(tokens), []

    def _fade(self, factor: float) -> None:
        self.hits, self.promised = self.hits * factor, self.promised * factor


def _promise(confidence: float) -> float:
    return 0.2 + 0.8 * confidence


class Pace:
    """One round of guessing. In `lockstep` a guess counts only if every row's is right."""

    def __init__(self, times: StepTimes, records: list[Record], most_guesses: int, lockstep: bool) -> None:
        self.records, self.most_guesses, self.lockstep = records, most_guesses, lockstep
        self.costs = times.of_target(most_guesses)
        self.draft_cost = times.of_draft(self.costs[0]) if self.costs else 0
        plans = enumerate(zip(self._expected_tokens(), self.costs, strict=False))
        self.rate = max((tokens / (cost + count * self.draft_cost) for count, (tokens, cost) in plans), default=0)

    def best_count(self) -> int:
        """It changes as guesses are made, with the draft's confidence in them. Time is priced at the best `rate`."""
        made = len(self.records[0].pending)
        worth = [
            tokens - self.rate * (cost + max(0, count - made) * self.draft_cost)
            for count, (tokens, cost) in enumerate(zip(self._expected_tokens(), self.costs, strict=False))
        ]
        return worth.index(max(worth)) if worth else 0

    def _expected_tokens(self) -> list[float]:
        """That a row gets from the step, by the number of guesses."""
        tokens, unbroken = [1.0], [1.0] * len(self.records)
        for index in range(len(self.costs) - 1):
            for row, record in enumerate(self.records):
                unbroken[row] *= record.chance(record.pending[index][1] if index < len(record.pending) else None)
            tokens.append(tokens[-1] + (math.prod(unbroken) if self.lockstep else sum(unbroken) / len(unbroken)))
        return tokens
