"""The randomness of sampling, as a function of the position, the row and the token.

It keeps no state but its key, so a draft can look ahead at the very noise that the target will meet.
"""

import torch
from torch import Tensor


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


# SplitMix64 (Steele, Lea and Flood): its step between counters, and the shifts and factors that scramble one.
TOKEN_STRIDE = _signed(0x9E3779B97F4A7C15)
ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
ROW_STRIDE, POSITION_STRIDE = _signed(TOKEN_STRIDE * (2**27 + 1)), _signed(TOKEN_STRIDE * (2**42 + 1))


class Noise:
    def __init__(self, seed: int | None, device: torch.device) -> None:
        """Without a seed, the key is one draw from torch's generator."""
        generator = None if seed is None else torch.Generator(device).manual_seed(seed % 2**64)
        self.key = torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)

    def gumbel(self, position: int, rows: Tensor, tokens: Tensor) -> Tensor:
        """(rows, count), for (rows, count) or (count,) token ids. Added to scores, it makes the highest a sample."""
        starts = self.key + rows[:, None] * ROW_STRIDE + _signed(position * POSITION_STRIDE)
        bits = starts + tokens * TOKEN_STRIDE
        for shift, factor in ROUNDS:
            bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
            bits *= factor
        # Small waits are the ones that win, and this way they keep float32's full precision.
        uniform = bits.bitwise_and_(2**63 - 1).float().mul_(2**-63).clamp_(2**-63, 1 - 2**-24)
        waits = uniform.neg_().log1p_().neg_()
        return waits.log_().neg_()
