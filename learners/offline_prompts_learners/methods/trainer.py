"""The one trainer: it ascends mean_i sum_a pi(a | x_i) * credit[i, a]."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offline_prompts.bandit import Generator
from offline_prompts.checks import one_of, positive, whole_number
from offline_prompts.logs import LoggedDataset
from offline_prompts.progress import tracked
from offline_prompts_learners.data import MANY_PROMPTS
from offline_prompts_learners.methods.problem import Batch, Problem
from offline_prompts_learners.nn.descent import AdamW
from offline_prompts_learners.nn.layers import randomise
from offline_prompts_learners.nn.sampling import draw_by_weight, draw_rows
from offline_prompts_learners.nn.scaling import Standardise, standardised
from offline_prompts_learners.params import Params
from offline_prompts_learners.policies import (
    EmbeddingPolicy,
    NetworkPolicy,
    PerPromptPolicy,
    SoftmaxPolicy,
    TorchPolicy,
)

Credit = Callable[[Batch], Tensor]  # Gives (b, k).

_PASSES = 16  # Over the logs, by default,
_MIN_STEPS = 300  # but enough steps to leave the uniform start,
_MAX_STEPS = 3000  # and a bounded time on large logs.
_SAMPLED_PROMPTS = 1024  # In play at each step, where there are many.
_TYPICAL_QUERIES = 8  # What a prompt typically writes is its mean over this many logged queries.
_LOWEST_LOGIT = -30  # Below the highest. Lower ones would give denormal numbers, which are many times slower.


class Step(NamedTuple):
    """What one step of ascent needs."""

    obs: Tensor  # (b, obs_dim)
    prompts: Tensor  # (1, k)
    credit: Callable[[Tensor], Tensor]  # From the policy's (b, k) probabilities to their (b, k) credit.

    def loss(self, policy: NetworkPolicy) -> Tensor:
        return policy_loss(policy.logits(self.obs, self.prompts), self.credit)


def policy_loss(logits: Tensor, credit: Callable[[Tensor], Tensor]) -> Tensor:
    """Minus the objective, for (b, k) logits."""
    return -_Objective.apply(logits, credit)


class _Objective(torch.autograd.Function):
    """mean_i sum_a pi(a | x_i) * credit[i, a], with the credit held fixed.

    Its gradient in a row's logits is pi * (credit - value). Supplying that is faster than going back through softmax.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, credit: Callable[[Tensor], Tensor]) -> Tensor:
        probs = logits.clamp(min=logits.amax(1, keepdim=True) + _LOWEST_LOGIT).softmax(1)
        credited = credit(probs)
        if credited.shape[-1:] != probs.shape[-1:]:
            raise ValueError(f"credit must have shape {tuple(probs.shape)}, not {tuple(credited.shape)}")
        earned = probs * credited.to(probs.dtype)
        value = earned.sum(1, keepdim=True)
        context.gradient = earned.addcmul_(probs, value, value=-1)
        return value.mean()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return context.gradient * (upstream / len(context.gradient)), None


@dataclass(kw_only=True)
class Trainer(Params):
    """Settings that all policy-gradient learners share.

    `policy` is "per_prompt", "embedding", or "auto": the first up to 4,096 prompts. `steps` defaults to 16 passes
    over the logs, but from 300 to 3,000. After `fit`, `history_` has each step's objective, in standard deviations
    of the reward. `monitor(step, policy)` is called every `monitor_every` steps, and its results go to `monitored_`.
    """

    seed: int = 0
    steps: int | None = None
    batch_size: int = 256
    learning_rate: float = 3e-3
    hidden: int = 64
    policy: str = "auto"
    device: str = "cpu"
    progress: bool = False
    monitor: Callable[[int, TorchPolicy], object] | None = None
    monitor_every: int = 100
    history_: list[float] = field(default_factory=list, init=False, repr=False)
    monitored_: dict[int, object] = field(default_factory=dict, init=False, repr=False)

    def check_settings(self) -> None:
        """Runs at the start of `fit`. A subclass adds its own."""
        one_of("policy", self.policy, "auto", "per_prompt", "embedding")
        for name in ("batch_size", "hidden", "monitor_every"):
            whole_number(name, getattr(self, name))
        if self.steps is not None:
            whole_number("steps", self.steps)
        positive("learning_rate", self.learning_rate)

    def new_policy(self, inputs: Standardise, prompt_features: Tensor, rng: torch.Generator) -> NetworkPolicy:
        """A uniform policy to start from, over the rows of `prompt_features`."""
        policy: NetworkPolicy
        if self.policy == "embedding" or (self.policy == "auto" and len(prompt_features) > MANY_PROMPTS):
            policy = EmbeddingPolicy(inputs, prompt_features, self.hidden)
        else:
            policy = PerPromptPolicy(inputs, len(prompt_features), self.hidden)
        randomise(policy.body, rng)
        return policy.to(self.device)

    def ascend(self, network: NetworkPolicy, draw: Callable[[], Step], steps: int, policy: TorchPolicy) -> None:
        """Trains `network`, and then freezes it. `policy` is what `monitor` sees: the network, or what holds it."""
        self.history_ = []
        self.monitored_ = {}
        optimiser = AdamW(network, self.learning_rate)
        for step in tracked(range(1, steps + 1), type(self).__name__, self.progress):
            objective = -float(optimiser.step(lambda: draw().loss(network)))
            if not math.isfinite(objective):
                raise ValueError(f"credit must be finite, and at step {step} its mean was {objective}")
            self.history_.append(objective)
            if self.monitor is not None and step % self.monitor_every == 0:
                self.monitored_[step] = self.monitor(step, policy)
        network.requires_grad_(False)


@dataclass(kw_only=True)
class CreditLearner(Trainer):
    """An offline method. A subclass defines `credit`, and `needs` if it reads more than the propensities.

    `generator_calls` is the most sentences to ask of a generator: by default 10,000, unless it is free.
    """

    generator_calls: int | None = None

    @property
    def needs(self) -> Collection[str]:
        """What `Problem` must have ready: any of "propensity", "logging" and "sentences"."""
        return ("propensity",)

    def credit(self, problem: Problem) -> Credit:
        """Fits whatever else the method needs, and returns the function from a `Batch` to its (b, k) credit."""
        raise NotImplementedError

    def fit(self, logs: LoggedDataset, generator: Generator | None = None) -> TorchPolicy:
        """Learns a policy from `logs`. `generator` is the frozen LLM, for methods that read sentences."""
        self.check_settings()
        problem = Problem(logs, generator, self.seed, self.device, self.generator_calls, self.needs)
        credit = self.credit(problem)
        network, policy = self.start(problem, credit)
        policy.fingerprint = problem.data.fingerprint
        self.ascend(network, self._drawing(problem, credit, network.n_prompts), self.steps_for(problem), policy)
        return policy

    def start(self, problem: Problem, credit: Credit) -> tuple[NetworkPolicy, TorchPolicy]:
        """The network to train, and the policy that acts by it: the same, unless only a pool is trained."""
        features = problem.data.prompt_features
        if "sentences" in self.needs:
            features = torch.cat([features, _typical_sentences(problem)], 1)
        network = self.new_policy(problem.data.obs_scaler, features, problem.rng)
        pool = self.prompt_pool(problem) if problem.data.n_prompts > MANY_PROMPTS else None
        return network, network if pool is None else SoftmaxPolicy(network, candidates=pool)

    def steps_for(self, problem: Problem) -> int:
        return self.steps or min(_MAX_STEPS, max(_MIN_STEPS, _PASSES * len(problem.data) // self.batch_size))

    def prompt_pool(self, problem: Problem) -> Tensor | None:
        """Where there are many prompts, those to train on and to serve. None is all of them."""
        return None

    def _drawing(self, problem: Problem, credit: Credit, choices: int) -> Callable[[], Step]:
        """Draws steps for a network with that many `choices`: the prompts, or POTEC's clusters."""
        data = problem.data
        pool = self.prompt_pool(problem)
        every_choice = data.prompts if choices == data.n_prompts else data.prompts[:, :choices]
        sampled = every_choice is data.prompts and choices > MANY_PROMPTS
        total_weight = None if data.weight is None else data.weight.double().cumsum(0)

        def draw() -> Step:
            if total_weight is None:
                rows = draw_rows(data.rows, self.batch_size, problem.rng)
            else:
                rows = draw_by_weight(total_weight, self.batch_size, problem.rng)
            if not sampled:
                return Step(
                    data.obs[rows], every_choice, lambda probs: credit(Batch(problem, rows, every_choice, probs))
                )
            sample = data.sample_prompts(_SAMPLED_PROMPTS, problem.rng, pool)
            prompts = torch.cat([sample[0], data.action[rows]]).unique()[None]
            # A softmax over a sample of the prompts overstates each one's probability by the inverse of this share.
            share = prompts.shape[1] / data.n_prompts
            return Step(data.obs[rows], prompts, lambda probs: credit(Batch(problem, rows, prompts, probs * share)))

        return draw


def _typical_sentences(problem: Problem) -> Tensor:
    """(n_prompts, dim): with these, an embedding policy also sees what each prompt writes."""
    data = problem.data
    means = [problem.sentences.mean(query[None], data.prompts)[0] for query in data.query[:_TYPICAL_QUERIES]]
    return standardised(torch.stack(means).mean(0))
