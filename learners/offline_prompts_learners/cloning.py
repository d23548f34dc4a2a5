"""What can be known of the logging policy: the policy itself, its propensities, or only its choices."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import checked_probs, chunks
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.descent import fit_network, hold_out, shuffled
from offline_prompts_learners.modules import Standardise
from offline_prompts_learners.policies import MANY_PROMPTS, FixedPolicy, PerPromptPolicy, TorchPolicy

_FOLDS = 3


@dataclass
class BehaviourCloning:
    """Imitates the logging policy by maximum likelihood. Prompts that were never logged get no probability.

    Where the context does not predict the choice, or there are more than 4,096 prompts, it is ignored.
    """

    seed: int = 0
    device: str = "cpu"

    def fit(self, logs: LoggedDataset, generator: object = None) -> TorchPolicy:
        obs, action = torch.tensor(logs.obs, device=self.device), torch.tensor(logs.action, device=self.device)
        rows = torch.arange(len(logs), device=self.device)
        return clone(obs, action, rows, logs.n_prompts, torch.Generator().manual_seed(self.seed))


@torch.no_grad()
def clone(obs: Tensor, action: Tensor, rows: Tensor, n_prompts: int, generator: torch.Generator) -> TorchPolicy:
    logged = action.bincount(minlength=n_prompts) > 0
    train, held_out = hold_out(rows, generator)

    def shares(rows: Tensor) -> Tensor:
        # Counts are smoothed the more, the less they vary beyond chance: a Dirichlet prior, by its moments.
        count = action[rows].bincount(minlength=n_prompts).double()
        mean, variance = count[logged].mean(), count[logged].var(correction=0)
        count = (count + (mean**2 / (variance - mean).clamp_min(1e-3)).clamp_min(0.1)) * logged
        return (count / count.sum()).float()

    if n_prompts > MANY_PROMPTS:
        return FixedPolicy(shares(rows))
    policy = PerPromptPolicy(Standardise.of(obs), n_prompts, 64).to(obs.device)
    policy.head.bias.copy_(shares(train).clamp_min(1e-30).log())

    def loss(rows: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(policy.logits(obs[rows]), action[rows])

    if fit_network(policy, loss, train, held_out, generator, rate=3e-2, decay=0.0, fresh=policy.body):
        return policy.requires_grad_(False)
    return FixedPolicy(shares(rows))


class LoggingPolicy:
    """Called with (b,) rows and (1, k) prompts, gives the logging policy's (b, k) probabilities there.

    The policy in the logs is used if there is one. Else, propensities that depend on the prompt alone define it.
    Else it is cloned, each row by a clone that did not see it, and corrected by the row's propensity if logged.
    """

    def __init__(self, logs: LoggedDataset, obs: Tensor, action: Tensor, generator: torch.Generator) -> None:
        self.logs, self.obs, self.action, self.generator = logs, obs, action, generator
        self.logged = None if logs.propensity is None else obs.new_tensor(logs.propensity)
        self.clones: list[TorchPolicy] = []
        self.shares = None if logs.logging_policy is not None else _context_free(logs, obs)
        if logs.logging_policy is None and self.shares is None:
            self.fold = shuffled(len(logs), generator, obs.device) % _FOLDS
            others = [torch.where((self.fold != fold) | (len(logs) < _FOLDS))[0] for fold in range(_FOLDS)]
            self.clones = [clone(obs, action, rows, logs.n_prompts, generator) for rows in others]
        # If every context can get every prompt, none is taken to be rarer than the rarest seen.
        self.floor = float(np.min(np.asarray(logs.propensity))) if reaches(logs, logs.n_prompts) else 0.0

    @torch.no_grad()
    def __call__(self, rows: Tensor, prompts: Tensor) -> Tensor:
        if self.shares is not None:
            return self.shares[prompts].expand(len(rows), -1)
        if not self.clones:
            given = checked_probs(self.logs.logging_policy, self.obs[rows].cpu().numpy(), self.logs.n_prompts)
            probs = torch.tensor(given, dtype=torch.float32, device=rows.device)
        else:
            probs = self.obs.new_empty(len(rows), self.logs.n_prompts)
            for fold, policy in enumerate(self.clones):
                inside = self.fold[rows] == fold
                probs[inside] = policy(self.obs[rows[inside]])
            if self.logged is not None:
                action, propensity = self.action[rows, None], self.logged[rows, None]
                probs = probs.clamp_min(self.floor).scatter_(1, action, 0)
                probs = (probs * (1 - propensity) / probs.sum(1, keepdim=True).clamp_min(1e-30)).clamp_min(self.floor)
                probs.scatter_(1, action, propensity)
        return probs if prompts.shape == (1, self.logs.n_prompts) else probs.gather(1, prompts.expand(len(rows), -1))

    def clone(self) -> TorchPolicy:
        """A network that imitates the policy, and can be saved."""
        if self.shares is not None:
            return FixedPolicy(self.shares)
        rows = torch.arange(len(self.logs), device=self.obs.device)
        return (
            self.clones[0] if self.clones else clone(self.obs, self.action, rows, self.logs.n_prompts, self.generator)
        )

    def propensity(self) -> Tensor:
        """The probability of each row's logged prompt."""
        rows = torch.arange(len(self.logs), device=self.obs.device)
        parts = chunks(len(rows), self.logs.n_prompts)
        propensity = torch.cat([self(rows[part], self.action[part, None])[:, 0] for part in parts])
        if not self.clones and not (propensity > 0).all():
            raise ValueError(f"logging_policy, row {int(propensity.argmin())}: the logged prompt has probability 0")
        return propensity.clamp_min(0.1 / len(rows)) if self.clones else propensity


def reaches(logs: LoggedDataset, prompts: int) -> bool:
    """Whether the propensities fit each context's having that many prompts open: 1 / propensity estimates it."""
    if logs.propensity is None:
        return False
    open_to = 1 / logs.propensity
    return bool(open_to.mean() + min(3 * open_to.std() / len(logs) ** 0.5, 0.3 * prompts) >= 0.999 * prompts)


def _context_free(logs: LoggedDataset, like: Tensor) -> Tensor | None:
    """The probability of each prompt, if the logged propensities agree with there being one."""
    if logs.propensity is None:
        return None
    shares = np.zeros(logs.n_prompts)
    shares[logs.action] = logs.propensity
    if shares.sum() > 1.01 or not np.allclose(shares[logs.action], logs.propensity, rtol=1e-3, atol=0):
        return None
    unseen = shares == 0
    shares[unseen] = max(0, 1 - shares.sum()) / max(1, unseen.sum())
    # Had the rest really gone to the unseen prompts, the logs would hold some of them.
    if unseen.any() and shares[unseen][0] * len(logs) > 10:
        return None
    return like.new_tensor(shares)
