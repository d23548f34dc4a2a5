"""The joint model: one linear model of reward, in which contexts, prompts and sentences all have a say."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from offline_prompts_learners.models.reward.base import ScoreModel
from offline_prompts_learners.models.reward.levels import Levels
from offline_prompts_learners.models.reward.sides import Expansion
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.layers import buffer, dot_with_table
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import stored_as


@stored_as("LowRank")
class LowRank(nn.Module):
    """The matrix `left` (rows, rank) times the transpose of `right` (columns, rank)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        super().__init__()
        self.left = buffer(left)
        self.right = buffer(right)


@stored_as("LevelEffects")
class LevelEffects(nn.Module):
    """What is particular to each of some `levels`. Every table by level ends in a row of zeros, for all later ones."""

    def __init__(self, levels: Levels, taste: LowRank, slopes: LowRank, own: Tensor) -> None:
        super().__init__()
        self.levels = levels
        self.taste = taste
        self.slopes = slopes
        self.own = buffer(own)


@stored_as("Joint")
class Joint(ScoreModel):
    """With x the context's `inputs`, and z the prompt's `embedding`, its sentence s, s less the query's usual one, 1:

    taste = x weight + taste[level]
    score = taste . z + x own[a] + own[level, a] + x quadratic x + x . slopes[level]
    """

    def __init__(
        self,
        inputs: Expansion,
        user_dim: int,
        embedding: Tensor,
        sentences: SentenceModel | None,
        weight: Tensor,
        own: LowRank,
        quadratic: LowRank,
        effects: Sequence[LevelEffects],
        rewards: Standardise | None,
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.user_dim = user_dim
        self.embedding = buffer(embedding)
        self.sentences = sentences
        self.weight = buffer(weight)
        self.own = own
        self.quadratic = quadratic
        self.effects: Any = nn.ModuleList(effects)
        self.rewards = rewards
        self.obs_dim = len(inputs.frequency)
        self.n_prompts = len(embedding)

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        context = self.inputs(obs)
        taste = context @ self.weight
        slopes = context @ self.quadratic.left @ self.quadratic.right.T
        score = dot_with_table(context @ self.own.left, self.own.right, prompts)
        for effects in self.effects:
            level = effects.levels(obs)
            taste += effects.taste.left[level] @ effects.taste.right.T
            slopes += effects.slopes.left[level] @ effects.slopes.right.T
            if len(effects.own) > 1:
                score += effects.own[level.clamp(max=len(effects.own) - 1)[:, None], prompts]

        width = self.embedding.shape[1]
        common = taste[:, -1:] + (slopes * context).sum(1, keepdim=True)
        if width:
            score += dot_with_table(taste[:, :width], self.embedding, prompts)
        if self.sentences is not None:
            query = obs[:, self.user_dim :]
            for_whole, for_change = taste[:, width:-1].chunk(2, 1)
            common -= self.sentences.liked(for_change, query, prompts.new_full((1, 1), self.n_prompts))
            score += self.sentences.liked(for_whole + for_change, query, prompts, sentence, noise)
        score += common
        return self._as_reward(score)
