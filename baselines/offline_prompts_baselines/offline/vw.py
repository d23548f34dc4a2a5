"""Vowpal Wabbit as an offline learner."""

from dataclasses import dataclass

import numpy as np

import offline_prompts as op
from offline_prompts_baselines.adapters.vw import VowpalWabbit
from offline_prompts_baselines.offline.features import COMPONENTS, context_features, mean_sentences
from offline_prompts_baselines.offline.simple import Greedy
from offline_prompts_learners.params import Params


@dataclass
class OfflineVowpalWabbit(Params):
    """One pass over the logs, with the context crossed with each prompt's identity and its mean sentence."""

    options: str = "--cb_type mtr -q xe -q xi -l 0.02"
    seed: int = 0

    def fit(self, logs: op.LoggedDataset, generator: object = None) -> Greedy:
        features = context_features(logs, COMPONENTS)
        context = features(logs.obs)
        # Its updates assume costs near 0, with a spread near 1.
        reward = (logs.reward - logs.reward.mean()) / (logs.reward.std() or 1)
        rows = logs.replace(
            user=context,
            query=context[:, :0],
            reward=reward,
            prompt_embedding=mean_sentences(logs),
            embedding_spans=(),
            logging_policy=None,
        )
        agent = VowpalWabbit(rows, f"--epsilon 0 {self.options}", self.seed).fit(rows)
        return Greedy(lambda obs: np.asarray(agent.probs(features(obs))), logs)
