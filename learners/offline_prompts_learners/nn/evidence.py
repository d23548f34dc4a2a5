"""What the data say of the variance of a set of weights, from how large their posterior means came out.

Take the set to have k directions, each with signal-to-noise ratio rho at the present variance. Each is then determined
by the data to the degree h = rho / (1 + rho). If the posterior means' squared norm is `ratio` times what the model
expects, the log evidence for c times that variance is, up to a constant,

    -k / 2 * (log(1 + c rho) + ratio * (1 + rho) / (1 + c rho)).

The new variance is the one whose h is the posterior mean of h. Small data thus leave it near the prior, where the
likeliest variance would jump between 0 and too much.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

_BAND_SPREAD = 0.6  # The standard deviation of a band's log variance around its block's.
_GRID = torch.linspace(-12, 8, 81, dtype=torch.double)  # Of log c.
_MAX_DETERMINED = 0.999
# Blocks that overlap all move at once, and would overshoot. So each takes a share of its step, and less after a turn.
_PACE = 0.7
_PACE_AFTER_TURN = 0.5
_PACE_OTHERWISE = 1.5
_MAX_CHANGE = 3.0
_SURELY_ABSENT = 0.75
_DOUBTFUL = 0.4
_SHRUNK = -0.7  # Log factors.
_SMALL = 1.0
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Variance:
    """That of a block's weights: a `guess`, times a factor for the block, times one for each band of its weights.

    The block explains nothing at all with the probability `prior_absent`, and given the data, with `absent`.
    Else the log of its factor is a priori normal, with the standard deviation `spread`.
    """

    guess: float
    prior_absent: float = 0.0
    spread: float = 1.5
    absent: float = 0.0
    log_factor: float = 0.0
    log_band_factors: Tensor | None = None
    last_change: float = 0.0
    pace: float = _PACE

    def is_ruled_out(self, strict: bool) -> bool:
        """Two blocks that explain the same thing each look absent beside the other, and must not both be dropped.

        So a block goes only if it still looked absent after its variance had shrunk, as the other's would have too.
        If `strict`, it also goes if it is merely in doubt and small.
        """
        if strict and self.absent > _DOUBTFUL and self.log_factor < _SMALL:
            return True
        return self.absent > _SURELY_ABSENT and self.log_factor - self.last_change < _SHRUNK

    def of_weights(self, band: Tensor) -> Tensor:
        """(size,), for weights in these bands."""
        return self.guess * (self.log_factor + self._bands(band)).exp()[band]

    def revised(self, band: Tensor, real: Tensor, expected: Tensor, information: Tensor, rows: int) -> Self:
        """From (size,) squares of the posterior means, their expectations, and the diagonal of X'X over the noise."""
        variance = self.of_weights(band)
        alone = information * variance / (1 + information * variance)  # What h would be, were no two columns alike.
        bands = self._bands(band)
        parts = torch.stack([real / variance, expected / variance, alone, alone.square()], 1)
        by_band = parts.new_zeros(len(bands), 4).index_add_(0, band, parts)

        offset = bands.new_full((1,), self.log_factor)
        change, absent = map(float, _revise(by_band.sum(0)[None], rows, offset, self.spread, self.prior_absent))
        pace = min(_PACE, self.pace * (_PACE_AFTER_TURN if change * self.last_change < 0 else _PACE_OTHERWISE))
        if len(bands) > 1:
            bands = bands + pace * (_revise(by_band, rows, bands - change, _BAND_SPREAD)[0] - change)
        change = pace * min(max(change, -_MAX_CHANGE), _MAX_CHANGE)
        log_factor = self.log_factor + change
        return replace(
            self, absent=absent, log_factor=log_factor, log_band_factors=bands, last_change=change, pace=pace
        )

    def _bands(self, band: Tensor) -> Tensor:
        if self.log_band_factors is None:
            return torch.zeros(int(band.max()) + 1, device=band.device)
        return self.log_band_factors


def _revise(sums: Tensor, rows: int, offset: Tensor, spread: float, absent: float = 0.0) -> tuple[Tensor, Tensor]:
    """The (sets,) changes in log variance, and the posterior probabilities that the variance is 0.

    A priori it is 0 with probability `absent`. Else its log is normal with standard deviation `spread`, around a
    centre that the present one lies `offset` above.
    """
    real, expected, total, total_of_squares = sums.double().T[:, :, None]
    # `expected` is k h. The diagonal tells k, which cannot exceed the number of rows.
    directions = (total.square() / total_of_squares.clamp_min(_TINY)).clamp(1, rows)
    determined = (expected / directions).clamp(_TINY, _MAX_DETERMINED)
    rho = determined / (1 - determined)
    grid = _GRID.to(rho.device)
    factor = torch.cat([grid.exp(), grid.new_zeros(1)])
    evidence = -(expected * (factor * rho).log1p() + real * (1 + rho) / (1 + factor * rho)) / (2 * determined)

    present = (-((grid + offset[:, None]) / spread).square() / 2).log_softmax(1)
    chances = torch.tensor([1 - absent, absent], device=rho.device).log()
    posterior = (evidence + torch.cat([chances[0] + present, chances[1].expand_as(rho)], 1)).softmax(1)
    signal_share = (posterior * factor / (1 + factor * rho)).sum(1)
    noise_share = (posterior / (1 + factor * rho)).sum(1)
    return (signal_share / noise_share).clamp_min(grid[0].exp()).log().float(), posterior[:, -1]
