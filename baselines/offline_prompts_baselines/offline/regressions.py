"""Rivals that are greedy in a regression from scikit-learn. Each tunes itself on the logs."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, RidgeCV

import offline_prompts as op
from offline_prompts_baselines.arrays import with_one
from offline_prompts_baselines.offline.features import COMPONENTS, PENALTIES, context_features, mean_sentences
from offline_prompts_baselines.offline.simple import Greedy, row_weights
from offline_prompts_learners.params import Params

_MAX_BOOSTING_ROUNDS = 500
_ROWS_TO_STOP_EARLY = 50


@dataclass
class RidgePerPrompt(Params):
    """A ridge regression on the context for each prompt, of what one for all prompts leaves.

    The prompts share one penalty, which leave-one-out error chooses.
    """

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> Greedy:
        features = context_features(logs)
        context = features(logs.obs)
        weight = row_weights(logs)
        residual = logs.reward - RidgeCV(PENALTIES).fit(context, logs.reward, weight).predict(context)
        context = with_one(context)  # Penalised too, so that a prompt with few rows cannot win by luck.
        own = {prompt: np.flatnonzero(logs.action == prompt) for prompt in np.unique(logs.action)}
        errors = np.zeros(len(PENALTIES))
        for rows in own.values():
            if len(rows) > 1:
                search = RidgeCV(PENALTIES, fit_intercept=False, store_cv_results=True)
                errors += search.fit(context[rows], residual[rows], weight[rows]).cv_results_.sum(0)
        ridge = Ridge(PENALTIES[errors.argmin()], fit_intercept=False)
        slopes = np.zeros((logs.n_prompts, context.shape[1]))
        for prompt, rows in own.items():
            slopes[prompt] = ridge.fit(context[rows], residual[rows], weight[rows]).coef_
        return Greedy(lambda obs: with_one(features(obs)) @ slopes.T, logs)


@dataclass
class RidgeOnMeanSentence(Params):
    """A ridge regression on context times each prompt's mean sentence, or without sentences its embedding."""

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> Greedy:
        features = context_features(logs, COMPONENTS)
        prompts = with_one(mean_sentences(logs))
        context = with_one(features(logs.obs))
        products = (context[:, :, None] * prompts[logs.action, None]).reshape(len(logs), -1)
        ridge = RidgeCV(PENALTIES, gcv_mode="eigen" if len(logs) < products.shape[1] else "svd")
        slopes = ridge.fit(products, logs.reward, row_weights(logs)).coef_.reshape(context.shape[1], -1)
        return Greedy(lambda obs: with_one(features(obs)) @ slopes @ prompts.T, logs)


@dataclass
class GradientBoosting(Params):
    """Boosted trees on the context, the prompt's mean sentence and its mean reward's rank, stopped on held-out rows."""

    seed: int = 0

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> Greedy:
        features = context_features(logs, COMPONENTS)
        # Trees split a category by the order of its mean rewards, and this does that for any number of prompts.
        mean = np.bincount(logs.action, logs.reward - logs.reward.mean(), logs.n_prompts)
        rank = (mean / (1 + np.bincount(logs.action, minlength=logs.n_prompts))).argsort().argsort()
        prompts = np.column_stack([mean_sentences(logs), rank])
        trees = HistGradientBoostingRegressor(
            max_iter=_MAX_BOOSTING_ROUNDS, early_stopping=len(logs) >= _ROWS_TO_STOP_EARLY, random_state=self.seed
        )
        trees.fit(np.c_[features(logs.obs), prompts[logs.action]], logs.reward, row_weights(logs))

        def scores(obs: np.ndarray) -> np.ndarray:
            pairs = np.c_[features(obs).repeat(len(prompts), 0), np.tile(prompts, (len(obs), 1))]
            # Ties, as where no tree splits on the prompt, go to the better mean.
            return trees.predict(pairs).reshape(len(obs), -1) + 1e-9 * logs.reward.std() * rank

        return Greedy(scores, logs)
