"""Stand-ins for a reward model, each fitted without one fold of the units, and what they show of personalising."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import chunks
from offline_prompts_learners.data import Data
from offline_prompts_learners.evaluation.ab_table import FEW_PROMPTS
from offline_prompts_learners.evaluation.noise import Noise
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.models.reward import FittedModel
from offline_prompts_learners.models.reward.blend import Blend
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.models.reward.selection import Selection
from offline_prompts_learners.models.sentences import SentenceFit
from offline_prompts_learners.nn.sampling import assign_folds

_TEST_ROWS = 400_000  # Folds are tested until they hold this many rows.
_TEST_ROWS_IF_MANY = 2400  # With many prompts, an interval is mostly extrapolation, which more rows narrow only slowly.
_REFERENCE_PROMPTS = 1024  # Where there are many prompts, this many stand for all.
_ROUNDING = 1e-5  # Predictions that differ by less than this share of the rewards' spread are the same.


@dataclass(frozen=True, eq=False)
class StandIns:
    """`models[fold[i]]` did not see row i. The last is the model of all rows, and has the rows that are not tested."""

    models: list[Blend]
    fold: Tensor  # (n,)
    linear: FittedModel | None  # The joint model of all rows, if the others hold a network and prompts are few.
    chances: int  # How many terms could have found a difference between contexts by luck.

    @classmethod
    def fit(
        cls, data: Data, rng: torch.Generator, folds: int, selection: Selection, sentences: SentenceFit | None
    ) -> Self:
        fold, outside = assign_folds(data.rows, folds, rng, data.unit)
        enough = _TEST_ROWS if data.n_prompts <= FEW_PROMPTS else _TEST_ROWS_IF_MANY
        tested = int(np.clip(np.ceil(folds * enough / len(data)), 1, folds))
        writers = [sentences.from_rows(rows) if sentences else None for rows in outside[:tested]]
        writers.append(sentences.model if sentences else None)
        models = selection.fit(data, rng, writers, [*outside[:tested], data.rows])
        linear = None
        if selection.linear is not None and data.n_prompts <= FEW_PROMPTS:
            (linear,) = selection.linear.fit(data, rng, writers[-1:], [data.rows])
        return cls(models, fold.clamp(max=tested), linear, selection.chances)

    @property
    def tested(self) -> np.ndarray:
        """(n,) of bool"""
        return (self.fold < len(self.models) - 1).cpu().numpy()

    def predictions(self, data: Data) -> Predictions:
        return Predictions(data, list(self.models), self.fold)

    def interaction(self, study: Study, rng: torch.Generator, means: list[Tensor]) -> float:
        """A t statistic: how surely the models' guesses at who likes which prompt predict rewards they did not see.

        `means` has each model's (n_prompts,) mean prediction, in the rewards' units. Everything is centred under the
        logging policy, so that only the draw of the prompt moves it.
        """
        data = study.data
        scale = float(data.reward_scaler.scale)
        reference = data.sample_prompts(_REFERENCE_PROMPTS, rng)
        predict = self.predictions(data)
        own_means = torch.stack(means) / scale
        effect = own_means[-1]
        tested = data.rows[self.fold < len(self.models) - 1]
        guesses = []
        surprises = []
        for part in chunks(len(tested), reference.shape[1]):
            rows = tested[part]
            action = data.action[rows]
            logging = study.logging(rows, reference)
            logging = logging / logging.sum(1, keepdim=True).clamp_min(torch.finfo(logging.dtype).tiny)
            level = (logging * predict(rows, reference)).sum(1)
            usual = (logging * own_means[:, reference[0]][self.fold[rows]]).sum(1)
            guesses.append(predict(rows, action[:, None])[:, 0] - level - (own_means[self.fold[rows], action] - usual))
            surprises.append(data.reward[rows] - level - (effect[action] - logging @ effect[reference[0]]))
        guess, surprise = (torch.cat(parts).double().cpu().numpy() for parts in (guesses, surprises))
        if guess.std() < _ROUNDING:
            return 0.0
        if data.weight is not None:
            guess = guess * data.weight[tested].cpu().numpy()
        surprise -= surprise.mean()
        noise = Noise.of(surprise, data.design.take(self.tested).unit, span=1.0)
        return float(guess @ surprise / max(noise.pooled(guess), noise.sandwich(guess * surprise)) ** 0.5)
