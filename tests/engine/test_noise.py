"""Sampling's noise is a standard Gumbel variable, independent from one position, row, token and seed to the next."""

import pytest
import torch

from fa_models.modeling_common.engine.noise import Noise

CPU, COUNT = torch.device("cpu"), 4096
ONE, MANY = torch.tensor([0]), torch.arange(COUNT)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: Noise(0, CPU).gumbel(0, ONE, MANY),
        lambda: Noise(0, CPU).gumbel(0, MANY, ONE),
        lambda: torch.cat([Noise(0, CPU).gumbel(position, ONE, ONE) for position in range(COUNT)]),
        lambda: torch.cat([Noise(seed, CPU).gumbel(0, ONE, ONE) for seed in range(COUNT)]),
    ],
    ids=["tokens", "rows", "positions", "seeds"],
)
def test_neighbouring_pairs_fill_the_square_evenly(draw):
    uniform = draw().flatten().neg().exp().neg().exp()  # through Gumbel's distribution function
    cells = (uniform[0::2] * 8).long() * 8 + (uniform[1::2] * 8).long()
    expected = COUNT / 2 / 64
    chi_squared = ((cells.bincount(minlength=64) - expected) ** 2 / expected).sum()
    assert chi_squared < 103.4  # with 63 degrees of freedom, at p = 0.001


def test_a_token_gets_the_same_noise_wherever_it_stands_in_a_shortlist():
    noise, tokens = Noise(1, CPU), torch.tensor([[7, 3, 4000], [4000, 7, 3]])
    rows = torch.tensor([2, 5])
    assert torch.equal(noise.gumbel(9, rows, tokens), noise.gumbel(9, torch.arange(6), MANY)[rows].gather(1, tokens))
