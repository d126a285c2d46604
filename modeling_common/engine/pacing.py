"""How many guesses a draft makes in a step: as many as pay for their time, by what has been measured so far."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

from .sequence import Sequence

SAMPLES = 5
ROUNDS_BETWEEN_RESETS = 400  # so that one bad spell of the machine is not believed for ever
SLOWEST_READING = 10e9  # bytes a second
# In steps of the draft, as measured on a CPU: a step that is not replayed, and how many more tokens double a step.
UNREPLAYED_STEP, TOKENS_FOR_A_STEP = 4, 8
FIRST_USE = 16  # reading a prompt, recording both models' steps, and the first wrong guesses
RECORDING_USES = 8  # a recording is expected to serve this often
HORIZON = 256  # an answer is not expected to go on for longer
TRIAL_SHARE, RETRIAL_SHARE = 0.05, 0.02  # of an answer's time, staked on a new draft, and on one that has failed


class StepTimes:
    """Seconds for a step of the draft, and for the target's with each number of guesses, at one size of batch."""

    def __init__(self) -> None:
        self.rounds, self.samples = 0, dict[int | None, deque[float]]()

    def add(self, guesses: int | None, seconds: float) -> None:
        """With None it is a step of the draft."""
        self.rounds += guesses is not None
        if guesses is not None and self.rounds % ROUNDS_BETWEEN_RESETS == 0:
            self.samples.clear()
        self.samples.setdefault(guesses, deque(maxlen=SAMPLES)).append(seconds)

    def known(self, guesses: int | None) -> float | None:
        """Noise only ever adds time. A width's first step is recorded, and a model's very first is audited."""
        samples = self.samples.get(guesses, ())
        return min(samples) if len(samples) >= (2 if guesses else 3) else None

    def of_target(self, most_guesses: int) -> list[float]:
        """By the number of guesses, as far as one past those that are known."""
        costs: list[float] = []
        while (known := self.known(len(costs))) is not None:
            costs.append(known)
        if costs:
            costs.append(max(1.03 * costs[-1], 2 * costs[-1] - costs[-2:][0]))
        return costs[: most_guesses + 1]


@dataclass
class Record:
    """How good the draft has been for one sequence: its hits, over the hits that its confidence promised."""

    PRIOR, FADE_BY_GUESS, FADE_BY_TOKEN = 1.0, 0.97, 0.995  # fading by the token makes an idle draft try again

    hits: float = 0
    promised: float = 0
    usual_promise: float = 0.7
    position: int = 0  # of the first of the guesses that wait to be judged
    pending: list[tuple[int, float]] = field(default_factory=list)  # each with its confidence
    staked: float = 0  # seconds, on letting the draft read what it had missed

    def chance(self, confidence: float | None) -> float:
        """That a guess is right if those before it are. None stands for a guess that has yet to be made."""
        promise = self.usual_promise if confidence is None else _promise(confidence)
        return min(0.99, promise * (self.hits + self.PRIOR) / (self.promised + self.PRIOR))

    def judge(self, tokens: list[int]) -> list[bool]:
        """Whether the last guesses were right, as far as the first wrong one."""
        self._fade(self.FADE_BY_TOKEN ** (len(tokens) - self.position))
        verdicts: list[bool] = []
        for (guess, confidence), token in zip(self.pending, tokens[self.position :], strict=False):
            if all(verdicts):
                verdicts.append(guess == token)
                self._fade(self.FADE_BY_GUESS)
                self.hits, self.promised = self.hits + verdicts[-1], self.promised + _promise(confidence)
                self.usual_promise += 0.1 * (_promise(confidence) - self.usual_promise)
        self.position, self.pending = len(tokens), []
        return verdicts

    def _fade(self, factor: float) -> None:
        self.hits, self.promised = self.hits * factor, self.promised * factor


def _promise(confidence: float) -> float:
    return 0.2 + 0.8 * confidence


class Pace:
    """One round of guessing. In `lockstep` a guess counts only if every row's is right."""

    def __init__(self, costs: list[float], draft_cost: float, records: list[Record], lockstep: bool) -> None:
        """`costs` are the target's, by the number of guesses."""
        self.costs, self.draft_cost, self.records, self.lockstep = costs, draft_cost, records, lockstep
        plans = enumerate(zip(self._expected_tokens(), costs, strict=True))
        self.rate = max(tokens / (cost + count * draft_cost) for count, (tokens, cost) in plans)

    def best_count(self) -> int:
        """It changes as guesses are made, with the draft's confidence in them. Time is priced at the best `rate`."""
        made = len(self.records[0].pending)
        worth = [
            tokens - self.rate * (cost + max(0, count - made) * self.draft_cost)
            for count, (tokens, cost) in enumerate(zip(self._expected_tokens(), self.costs, strict=True))
        ]
        return worth.index(max(worth))

    def _expected_tokens(self) -> list[float]:
        """That a row gets from the step, by the number of guesses."""
        tokens, unbroken = [1.0], [1.0] * len(self.records)
        for index in range(len(self.costs) - 1):
            for row, record in enumerate(self.records):
                unbroken[row] *= record.chance(record.pending[index][1] if index < len(record.pending) else None)
            tokens.append(tokens[-1] + (math.prod(unbroken) if self.lockstep else sum(unbroken) / len(unbroken)))
        return tokens


class Pacer:
    """What has been learnt about one draft and one target. It lasts from call to call."""

    def __init__(self, draft_bytes: float, target_bytes: float) -> None:
        self.draft_bytes, self.target_bytes = draft_bytes, target_bytes
        self.times: dict[tuple[int, int], StepTimes] = defaultdict(StepTimes)
        self.recorded: set[tuple[int, int]] = set()  # the target's steps, as (rows, guesses)
        self.hit_rate: float | None = None

    def times_for(self, sequences: list[Sequence]) -> StepTimes:
        length = max(256, *(len(sequence.tokens) for sequence in sequences))
        return self.times[len(sequences), length.bit_length()]

    def judge(self, record: Record, tokens: list[int]) -> None:
        for is_right in record.judge(tokens):
            self.hit_rate = 0.95 * (self.hit_rate or 0) + 0.05 * is_right

    def plan(
        self, sequences: list[Sequence], records: list[Record], lags: list[int], most_guesses: int, lockstep: bool
    ) -> Pace | None:
        """None if it is better not to guess. `lags` are how many of each sequence's tokens the draft has to read."""
        times = self.times_for(sequences)
        if len(costs := times.of_target(most_guesses)) < 2:
            return None
        untimed = self.draft_bytes * min(costs[0] / self.target_bytes, 1 / SLOWEST_READING)
        draft_cost = times.known(None) or untimed
        for count in range(1, len(costs)):
            if (len(sequences), count) not in self.recorded:
                costs[count] += draft_cost * UNREPLAYED_STEP / RECORDING_USES
        pace = Pace(costs, draft_cost, records, lockstep)
        behind = [(s, record, lag) for s, record, lag in zip(sequences, records, lags, strict=True) if lag > 2]
        stakes = [self._stake(pace, *row) for row in behind]
        if not pace.best_count() or None in stakes:
            return None
        for (_, record, _), stake in zip(behind, stakes, strict=True):
            record.staked += stake or 0
        return pace

    def _stake(self, pace: Pace, sequence: Sequence, record: Record, lag: int) -> float | None:
        """What catching up costs, or None if the rest of the answer may not repay that."""
        overhead = UNREPLAYED_STEP if record.staked else FIRST_USE
        stake, plain = pace.draft_cost * (overhead + lag / TOKENS_FOR_A_STEP), pace.costs[0]
        ahead = min(sequence.limit - len(sequence.tokens), HORIZON)
        if (self.hit_rate or 0) > 0.4:  # it has proved itself, but this answer may be harder
            return stake if stake <= ahead * (plain - 1 / pace.rate) / 2 else None
        steps = sequence.prompt_length / TOKENS_FOR_A_STEP + len(sequence.tokens) - sequence.prompt_length + ahead
        share = TRIAL_SHARE if self.hit_rate is None else RETRIAL_SHARE
        return stake if record.staked + stake <= share * steps * plain else None
