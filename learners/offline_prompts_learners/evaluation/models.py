"""The models that estimators share."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from offline_prompts_learners.data import Data
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.models.llm import BudgetedLLM
from offline_prompts_learners.models.logging_policy import LoggingModel
from offline_prompts_learners.models.reward import FittedModel, RewardModel, fit_reward
from offline_prompts_learners.models.reward.base import as_fitted
from offline_prompts_learners.models.reward.predictions import Predictions
from offline_prompts_learners.models.reward.selection import Selection, select_models
from offline_prompts_learners.models.sentences import SentenceFit, SentenceModel
from offline_prompts_learners.nn.sampling import independent
from offline_prompts_learners.weights import ClusterWeights, ImportanceWeights
from offline_prompts_learners.weights.cluster import cluster_prompts
from offline_prompts_learners.weights.similarity import Kernel, bandwidths_for

Fitted = TypeVar("Fitted")

KERNEL_SHARES = [0.002, 0.005, 0.012, 0.03, 0.07, 0.17]  # Of the prompts, that each kernel spans. Narrowest first.
_REFERENCE_PROMPTS = 2048  # Where there are many prompts, this many stand for all in a density.


def _once(fit: Callable[["Models"], Fitted]) -> Callable[["Models"], Fitted]:
    @wraps(fit)
    def remembered(models: "Models") -> Fitted:
        if fit.__name__ not in models._fitted:
            models._fitted[fit.__name__] = fit(models)
        return models._fitted[fit.__name__]

    return remembered


class Models:
    """Each method fits its model at the first call, and gives the same one after that.

    Each has a random stream of its own, so no estimate depends on what was asked before it. See `Evaluator` for the
    settings.
    """

    def __init__(
        self,
        source: Data | Study,
        *,
        seed: int,
        llm: BudgetedLLM | None,
        reward_model: Any,
        selection: Selection | None,
        bandwidth: float | None,
        clusters: int,
    ) -> None:
        data = source.data if isinstance(source, Study) else source
        self._source = source
        self._seed = seed
        self._llm = llm
        self._selection = selection
        self._bandwidth = bandwidth
        self._clusters = clusters
        self._fitted: dict[str, Any] = {}
        self._reward_model: RewardModel | FittedModel | Predictions | None
        if reward_model is None or isinstance(reward_model, RewardModel | Predictions):
            self._reward_model = reward_model
        else:
            self._reward_model = as_fitted(reward_model, data)

    @_once
    def study(self) -> Study:
        """The logs' design and propensities, and their rewards less time's effect."""
        return self._source if isinstance(self._source, Study) else Study.of(self._source, self._seed)

    def logging(self) -> LoggingModel:
        """pi0(a | x_i)"""
        return self.study().logging

    @_once
    def importance_weights(self) -> ImportanceWeights:
        """With the logged propensities, or else estimated ones."""
        return ImportanceWeights(self._data.action, self.study().propensity)

    @_once
    def cluster_weights(self) -> ClusterWeights:
        """Over k-means clusters of the prompts' embeddings."""
        return ClusterWeights.of(self._data, self.logging(), cluster_prompts(self._data, self._clusters, self._seed))

    @_once
    def sentences(self) -> SentenceModel:
        """A fitted reward model's own, if it has one."""
        given = self._reward_model.models[0] if isinstance(self._reward_model, Predictions) else self._reward_model
        own = given.sentence_model if isinstance(given, FittedModel) else None
        return own or self._sentence_fit().model

    @_once
    def _sentence_fit(self) -> SentenceFit:
        return SentenceFit(self._data, self.rng("sentences"), self._llm, None)

    @_once
    def selection(self) -> Selection:
        """The reward models that these logs bear out, unless a selection was given."""
        return self._selection or select_models(self._data, self.rng("selection"), self._sentences_if_logged())

    @_once
    def reward(self) -> Predictions:
        """q(x_i, a), in standard units: from the model that was given, or else cross-fitted."""
        data = self._data
        if isinstance(self._reward_model, Predictions):
            return self._reward_model
        if isinstance(self._reward_model, FittedModel):
            return Predictions.of(data, self._reward_model)
        settings = self._reward_model
        rng = self.rng("reward")

        def fit(folds: list[Tensor]) -> Sequence[FittedModel]:
            reads = data.logs.sentence_embedding is not None if settings is None else settings.reads_sentences
            writers = [self._sentence_fit().from_rows(rows) if reads else None for rows in folds]
            if settings is None:
                return self.selection().fit(data, rng, writers, folds)
            return [fit_reward(data, rng, settings, *each) for each in zip(writers, folds, strict=True)]

        return Predictions.cross_fitted(data, rng, fit)

    @_once
    def calibrated_reward(self) -> Predictions:
        """The same, scaled to fit these rewards best."""
        return self.reward().calibrated()

    @_once
    def sentence_kernels(self) -> list[Kernel]:
        """Narrowest first."""
        sentences = self.sentences()
        if self._bandwidth is None:
            bandwidths = bandwidths_for(KERNEL_SHARES, self._data, sentences, self.rng("bandwidths"))
        else:
            bandwidths = [self._bandwidth / sentences.unit]
        return [Kernel("gaussian", bandwidth, sentences.dim, float(sentences.noise)) for bandwidth in bandwidths]

    def reference_prompts(self) -> Tensor:
        """(1, k): the prompts that densities are summed over. The same at every call."""
        return self._data.sample_prompts(_REFERENCE_PROMPTS, self.rng("reference"))

    def rng(self, purpose: str) -> torch.Generator:
        """A fresh stream, which the seed and `purpose` decide."""
        return independent(self._seed, purpose)

    @property
    def _data(self) -> Data:
        return self.study().data

    def _sentences_if_logged(self) -> SentenceModel | None:
        return None if self._data.logs.sentence_embedding is None else self.sentences()
