"""Choosing among reward models by what matters to a policy: how well they tell prompts apart in the same context."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offline_prompts.progress import tracked
from offline_prompts_learners.descent import draw_rows, hold_out, shuffled
from offline_prompts_learners.problem import Problem
from offline_prompts_learners.reward_models import MAX_BILINEAR, RewardModel
from offline_prompts_learners.reward_networks import Bilinear, Blend, FittedModel

ON_SENTENCES = tuple(RewardModel(family, "sentence") for family in ("bilinear", "mlp", "towers"))
ON_PROMPTS = (RewardModel("bilinear", "prompt"), RewardModel("mlp", "embedding"), RewardModel("towers", "prompt"))
_SIGNIFICANT = 3.0  # Standard errors. Strict, because several candidates compete, and networks stop on the same rows.


@dataclass(frozen=True)
class Choice:
    """The chosen models with their weights. It fits like a `RewardModel`.

    `evidence` has each candidate's t statistic for predicting held-out differences between prompts.
    """

    models: tuple[RewardModel, ...]
    effect: tuple[float, ...]
    level: tuple[float, ...]
    reference: Tensor
    evidence: dict[str, float]
    sentences_matter: bool
    trials: tuple[FittedModel, ...]  # The models as they were fitted for the choice.

    def solve(self, problem: Problem, rows: Tensor) -> tuple[Blend, "Choice"]:
        models: list[FittedModel] = [settings.solve(problem, rows)[0] for settings in self.models]
        return Blend(models, list(self.effect), list(self.level), self.reference), self

    def refined(self, problem: Problem) -> Blend:
        """Fitted on all the rows that the choice was made on. Networks go on from their trials, which is quicker."""
        pairs = zip(self.models, self.trials, strict=True)
        models = [settings.solve(problem, problem.rows, start=trial)[0] for settings, trial in pairs]
        return Blend(models, list(self.effect), list(self.level), self.reference)

    @property
    def sentences_suffice(self) -> bool:
        return self.sentences_matter and all(model.view == "sentence" for model in self.models)

    def __str__(self) -> str:
        total = sum(self.effect)
        return " + ".join(
            f"{model} ({weight / total:.0%})" for model, weight in zip(self.models, self.effect, strict=True)
        )


def all_candidates(problem: Problem) -> tuple[RewardModel, ...]:
    if problem.logs.sentence_embedding is None:
        return ON_PROMPTS
    return (*ON_SENTENCES, *ON_PROMPTS, RewardModel("towers", "both"))


def _folds(problem: Problem) -> list[tuple[Tensor, Tensor]]:
    """(train, held-out) rows: one split, or if that would hold out too few to judge by, cross-validation."""
    n = len(problem.rows)
    if n >= 1600 or n < 6:
        return [hold_out(problem.rows, problem.torch_rng, 0.25 if n < 20_000 else 0.15)]
    fold = shuffled(n, problem.torch_rng, problem.device) % 3
    return [(problem.rows[fold != index], problem.rows[fold == index]) for index in range(3)]


@torch.no_grad()
def choose(problem: Problem, candidates: tuple[RewardModel, ...], progress: bool = False) -> Choice:
    """Stacks the candidates on held-out rows, adding one at a time while it helps significantly.

    A model's effect on a row is its prediction for the logged prompt less its level there. Sentence models predict
    from the stand-in's sentence, not the logged one, because that is all a policy will have.
    """
    reference = problem.action[draw_rows(problem.rows, 24, problem.torch_rng)][None]
    folds = _folds(problem)
    fitted, trials, levels, effects = [], [], [], []
    for settings in tracked(candidates, "Fitting reward models", progress):
        untrained = settings.untrained(problem)
        if isinstance(untrained, Bilinear) and untrained.weight.numel() > MAX_BILINEAR:
            continue
        parts = []
        for train, held_out in folds:
            # Stopping on a few rows flatters a network there, so then it sets aside rows of its own.
            model, taken = settings.solve(problem, train, held_out if len(folds) == 1 else None)
            obs, action = problem.obs[held_out], problem.action[held_out, None]
            parts.append(torch.stack([model(obs, reference).mean(1), model(obs, action)[:, 0]]))
        mean, predicted = torch.cat(parts, 1).double().cpu().numpy()
        fitted.append(taken)
        trials.append(model)
        levels.append(mean)
        effects.append(predicted - mean)
    reward = problem.logs.reward[torch.cat([held_out for _, held_out in folds]).cpu().numpy()]
    level, effect = np.stack(levels, 1), np.stack(effects, 1)

    def t_statistics(chosen: list[int]) -> np.ndarray:
        known = np.c_[np.ones(len(reward)), level, effect[:, chosen]]
        both = np.c_[reward, effect]
        rest = both - known @ np.linalg.lstsq(known, both, rcond=1e-6)[0]
        products = rest[:, :1] * rest[:, 1:]
        spread = np.maximum(products.std(0), rest[:, 0].std() * rest[:, 1:].std(0))
        useless = rest[:, 1:].std(0) < 1e-4 * reward.std()
        return np.where(useless, 0, products.sum(0) / (spread * np.sqrt(len(reward)) + 1e-30))

    evidence = t_statistics([])
    # Among near equals, the simplest model extrapolates best, and one that needs only sentences shares the most.
    bonus = np.array([(model.family == "bilinear") + 0.5 * (model.view == "sentence") for model in fitted])
    chosen = [int(np.argmax(evidence + bonus * np.clip(evidence / _SIGNIFICANT, 0, 1)))]
    while len(chosen) < 3 and (gain := t_statistics(chosen)).max() > _SIGNIFICANT:
        chosen.append(int(gain.argmax()))

    # Weights are pulled gently towards an even share, which decides them when the held-out rows cannot.
    design = np.c_[effect[:, chosen], level[:, chosen] - level[:, chosen].mean(0)]
    even, pull = np.full(design.shape[1], 1 / len(chosen)), 4 * reward.var() + 1e-30
    gap = reward - reward.mean() - design @ even
    weights = even + np.linalg.solve(design.T @ design + pull * np.eye(len(even)), design.T @ gap)
    on_effect, on_level = weights[: len(chosen)].clip(0.01), weights[len(chosen) :]
    constant = np.mean(reward - effect[:, chosen] @ on_effect - level[:, chosen] @ on_level)
    return Choice(
        tuple(fitted[index] for index in chosen),
        tuple(on_effect.tolist()),
        (*on_level.tolist(), float(constant)),
        reference,
        {str(model): float(value) for model, value in zip(fitted, evidence, strict=True)},
        any(model.view == "sentence" and value > _SIGNIFICANT for model, value in zip(fitted, evidence, strict=True)),
        tuple(trials[index] for index in chosen),
    )
