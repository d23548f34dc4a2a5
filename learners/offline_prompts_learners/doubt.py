"""Exploration that goes where the doubt is: to prompts that may yet be the best, and to those that are new."""

import torch
from torch import Tensor, nn

from offline_prompts_learners.nn.layers import buffer
from offline_prompts_learners.saving import stored_as

# Stored policies depend on these two.
_FOR_UNTRIED = 0.1  # Of the requests, between them.
# Thompson sampling explores too much for a policy that is learned again in weeks, so errors count half.
_SHARPNESS = 2.0


@stored_as("Doubt")
class Doubt(nn.Module):
    """Each prompt's standard `error`, in the units of the scores, and whether it is `untried`. Both are (n_prompts,).

    A rival that is z standard errors behind the first choice has the odds against it of a chance of Phi(-2 z). The
    rivals get at `most` that share between them.
    """

    def __init__(self, error: Tensor, untried: Tensor, most: float = 0.2) -> None:
        super().__init__()
        self.error = buffer(error.float())
        self.untried = buffer(untried)
        self.most = most

    def forward(self, scores: Tensor, candidates: Tensor, servable: Tensor | None) -> Tensor:
        """(b, n_prompts): each prompt's share of the first choice's requests, given (b, candidates) scores."""
        top, place = scores.max(1, keepdim=True)
        variance = self.error[candidates].square()
        behind = (top - scores) / (variance + variance[place]).sqrt()
        chance = torch.special.ndtr(-_SHARPNESS * behind).nan_to_num_(nan=0).scatter_(1, place, 0)
        odds = chance / (1 - chance)
        total = odds.sum(1, keepdim=True)
        shares = odds / torch.maximum(1 + total, total / self.most)

        untried = self.untried.expand(len(scores), -1) if servable is None else self.untried & servable
        trials = untried * (_FOR_UNTRIED / untried.sum(1, keepdim=True).clamp_min(1))
        return trials.index_add_(1, candidates, shares)
