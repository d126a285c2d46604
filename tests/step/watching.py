"""Seeing what steps a model takes, without a hook, which would change them."""

import contextlib
from unittest import mock

from fa_models.modeling_common.step.cpu_tape import Tape
from fa_models.modeling_common.step.stepper import Stepper


@contextlib.contextmanager
def steps(model=None):
    """Yields a list that receives each step, or each of this model's, as {slot: how many tokens it brought}."""
    seen, run = [], Stepper.run

    def watch(self, feeds, ids=None):
        if model is None or self.model is model:
            seen.append({feed.slot: len(feed.tokens) for feed in feeds})
        return run(self, feeds, ids)

    with mock.patch.object(Stepper, "run", watch):
        yield seen


def tape_replays():
    return mock.patch.object(Tape, "replay", autospec=True, side_effect=Tape.replay)
