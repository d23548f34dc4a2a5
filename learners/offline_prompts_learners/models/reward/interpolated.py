"""A network's scores for many prompts, from its scores for a few.

A table of scores, contexts by prompts, has low rank, so a few of its columns predict the others. This is the
interpolative decomposition (Cheng, Gimbutas, Martinsson and Rokhlin, 2005), with the columns from a pivoted QR.
"""

import scipy.linalg
import torch
from torch import Tensor

from offline_prompts_learners.models.reward.base import FittedModel
from offline_prompts_learners.models.reward.blend import Blend
from offline_prompts_learners.models.reward.factors import Factors
from offline_prompts_learners.models.reward.families import Network
from offline_prompts_learners.nn.layers import append_one, buffer, dot_with_table
from offline_prompts_learners.saving import stored_as

_ANCHORS = (16, 24, 32, 48, 64, 96)  # The counts that are tried, in turn.
_PROMPTS_PER_ANCHOR = 4  # With fewer, too little time is saved.
_MAX_PIVOTS = 1024  # Prompts that anchors are picked from.
_MAX_REGRET = 0.002  # Of the best prompt's lead over the average one, by the network's own scores.
_COLLINEAR = 1e-4  # Float32 scores hold nothing but rounding below this share of their largest singular value.


@stored_as("Interpolated")
class Interpolated(FittedModel):
    """The `model`'s scores for the (1, m) `anchors`, then a one, times each row of `weight` (n_prompts, m + 1)."""

    def __init__(self, model: Blend, anchors: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.model = model
        self.anchors = buffer(anchors)
        self.weight = buffer(weight)
        self.obs_dim = model.obs_dim
        self.n_prompts = model.n_prompts
        self.fingerprint = model.fingerprint

    @property
    def origin(self) -> float:
        return self.model.origin

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        if sentence is not None or noise is not None:
            return self.model(obs, prompts, sentence, noise)
        return dot_with_table(append_one(self.model(obs, self.anchors)), self.weight, prompts)


def interpolated(model: Blend, obs: Tensor, candidates: Tensor) -> FittedModel:
    """With the fewest anchors that pick among the `candidates` as well as `model` does, or else `model` itself.

    Half of the contexts `obs` fit it, and the others check it.
    """
    counts = [count for count in _ANCHORS if count * _PROMPTS_PER_ANCHOR <= len(candidates)]
    if not counts or not any(isinstance(member, Network | Factors) for member in model.models):
        return model
    fitting, checking = model(obs, model.every_prompt(obs)).chunk(2)
    mean = fitting.mean(0)
    fitting = fitting - mean
    eligible = candidates[:: 1 + len(candidates) // (_MAX_PIVOTS + 1)]
    _, order = scipy.linalg.qr(fitting[:, eligible].cpu().numpy(), mode="r", pivoting=True)
    exact = checking[:, candidates]
    lead = (exact.amax(1) - exact.mean(1)).mean()
    for count in counts:
        anchors = eligible[order[:count].tolist()]
        slope = torch.linalg.pinv(fitting[:, anchors], rtol=_COLLINEAR) @ fitting
        weight = torch.cat([slope, (mean - mean[anchors] @ slope)[None]]).T
        picked = (append_one(checking[:, anchors]) @ weight[candidates].T).argmax(1, keepdim=True)
        if (exact.amax(1, keepdim=True) - exact.gather(1, picked)).mean() <= _MAX_REGRET * lead:
            return Interpolated(model, anchors[None], weight.contiguous())
    return model
