"""A fitted policy on queries and prompts that it never met, by what the LLM writes for them."""

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import Generator, Prompts, chunks
from offline_prompts.fingerprint import Fingerprint
from offline_prompts_learners.data import to_tensor
from offline_prompts_learners.models.llm import BudgetedLLM
from offline_prompts_learners.models.reward import FittedModel
from offline_prompts_learners.models.reward.interpolated import Interpolated
from offline_prompts_learners.models.sentences.recurring import distinct_queries
from offline_prompts_learners.policies import EpsilonGreedyPolicy, TorchPolicy


class GeneratingPolicy(TorchPolicy):
    """Asks `generator` for every prompt's sentence, and takes the one that the reward model of `policy` likes best.

    That is a call for each prompt and each distinct query in a batch. `prompts` are the generator's, if they are not
    those that the policy learned on. They are then judged by their sentences alone.
    """

    def __init__(self, policy: EpsilonGreedyPolicy, generator: Generator, prompts: Prompts | None = None) -> None:
        super().__init__()
        model = getattr(policy, "model", None)
        model = model.model if isinstance(model, Interpolated) else model
        if not (isinstance(policy, EpsilonGreedyPolicy) and isinstance(model, FittedModel) and model.sentence_model):
            raise ValueError("policy must be greedy in a reward model that reads sentences, and this one reads none")
        self.policy = policy
        self.model = model
        self.sentences = model.sentence_model
        self.obs_dim = policy.obs_dim
        self.n_prompts = policy.n_prompts if prompts is None else len(prompts.embedding)
        self.fingerprint = policy.fingerprint if prompts is None else Fingerprint.of(prompts)
        self._are_new = self.fingerprint != policy.fingerprint
        self._generator = generator
        if self.fingerprint and getattr(generator, "fingerprint", None) not in (None, self.fingerprint):
            raise ValueError("generator is for other prompts than these: give its own as `prompts=`")
        if self._are_new and policy.limits is not None:
            raise ValueError("this policy withholds or retires prompts, which it could not do among others")

    def forward(self, obs: Tensor) -> Tensor:
        query = obs[:, obs.shape[1] - len(self.sentences.inputs.mean) :].cpu().numpy()
        distinct = distinct_queries(query)
        scores = torch.empty(len(obs), self.n_prompts, device=obs.device)
        for label, first in enumerate(distinct.first_row):
            rows = to_tensor(np.flatnonzero(distinct.of_row == label), obs.device)
            scores[rows] = self._scores(obs[rows], query[first])
        if (servable := self.policy.servable(obs)) is not None:
            scores.masked_fill_(~servable, -torch.inf)
        return torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1)

    def _scores(self, obs: Tensor, query: np.ndarray) -> Tensor:
        """(b, n_prompts), for rows that share one `query`."""
        llm = BudgetedLLM(self._generator, None, 0)
        written = llm.write(np.tile(query, (self.n_prompts, 1)), np.arange(self.n_prompts))
        if written.shape[1] != self.sentences.dim:
            raise ValueError(f"generator gave {written.shape[1]} dimensions, and the logs had {self.sentences.dim}")
        sentence = self.sentences.outputs(to_tensor(written, obs.device))
        # New prompts all borrow the first one's identity, which so favours none of them.
        prompts = self.every_prompt(obs) * (not self._are_new)
        parts = [obs[rows] for rows in chunks(len(obs), sentence.numel())]
        return torch.cat(
            [self.model(part, prompts.expand(len(part), -1), sentence.expand(len(part), -1, -1)) for part in parts]
        )
