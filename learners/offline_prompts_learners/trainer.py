"""The one trainer: it ascends mean_i sum_a pi(a | x_i) * credit[i, a]."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from offline_prompts.bandit import Generator
from offline_prompts.checks import one_of
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.descent import descend, draw_rows
from offline_prompts_learners.modules import Standardise, randomise
from offline_prompts_learners.policies import MANY_PROMPTS, EmbeddingPolicy, NetworkPolicy, PerPromptPolicy, TorchPolicy
from offline_prompts_learners.problem import Batch, Problem

Credit = Callable[[Batch], Tensor]
# Gives a minibatch: observations, the (1, k) prompts in play, and their credit given the current probabilities.
Draw = Callable[[], tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]]


def policy_loss(logits: Tensor, credit: Callable[[Tensor], Tensor]) -> Tensor:
    """Minus the objective. Its gradient in the logits, pi * (credit - value), is supplied directly, which is faster."""
    with torch.no_grad():
        # Raising the far tail of the softmax avoids denormal numbers, which are many times slower.
        probs = (logits - logits.amax(1, keepdim=True)).clamp_(min=-30).softmax(1)
        gain = probs * credit(probs)
        value = gain.sum(1, keepdim=True)
        gradient = gain.addcmul_(probs, value, value=-1)
    surrogate = torch.dot(logits.flatten(), gradient.flatten()) / len(logits)
    return -(surrogate - surrogate.detach() + value.mean())


@dataclass(kw_only=True)
class Trainer:
    """Settings that all policy-gradient learners share.

    `policy` is "per_prompt", "embedding", or "auto": the first up to 4,096 prompts. `steps` defaults to 16 passes
    over the logs, but from 300 to 3,000. After `fit`, `history_` has each step's objective, in standard deviations
    of the reward. `monitor(step, policy)` is called `monitor_every` steps, and its results go to `monitored_`.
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

    def new_policy(self, inputs: Standardise, prompt_features: Tensor, generator: torch.Generator) -> NetworkPolicy:
        one_of("policy", self.policy, "auto", "per_prompt", "embedding")
        if min(self.batch_size, self.hidden, self.steps or 1, self.monitor_every) < 1 or not self.learning_rate > 0:
            raise ValueError("steps, batch_size, hidden, monitor_every and learning_rate must be positive")
        policy: NetworkPolicy
        if self.policy == "embedding" or (self.policy == "auto" and len(prompt_features) > MANY_PROMPTS):
            policy = EmbeddingPolicy(inputs, prompt_features, self.hidden)
        else:
            policy = PerPromptPolicy(inputs, len(prompt_features), self.hidden)
        randomise(policy.body, generator)
        return policy.to(self.device)

    def ascend(self, policy: NetworkPolicy, draw: Draw, steps: int, shown: TorchPolicy | None = None) -> None:
        def loss() -> Tensor:
            obs, prompts, credit = draw()
            return policy_loss(policy.logits(obs, prompts), credit)

        self.history_, self.monitored_ = [], {}
        label = type(self).__name__ if self.progress else None
        for step, value in descend(policy, loss, steps, self.learning_rate, label=label):
            self.history_.append(-float(value))
            if self.monitor is not None and step % self.monitor_every == 0:
                self.monitored_[step] = self.monitor(step, shown or policy)
        policy.requires_grad_(False)


@dataclass(kw_only=True)
class CreditLearner(Trainer):
    """An offline method. A subclass defines `credit`, and nothing else.

    `generator_calls` is the most sentences to ask of a generator: by default 10,000, unless it is free.
    """

    generator_calls: int | None = None

    def credit(self, problem: Problem) -> Credit:
        """Fits whatever the method needs, and returns the function from a `Batch` to its (b, k) credit."""
        raise NotImplementedError

    def fit(self, logs: LoggedDataset, generator: Generator | None = None) -> TorchPolicy:
        return self.solve(Problem(logs, generator, self.seed, self.device, self.generator_calls))

    def solve(self, problem: Problem) -> TorchPolicy:
        credit = self.credit(problem)
        policy = self.new_policy(problem.inputs, self.prompt_features(problem), problem.torch_rng)

        def draw() -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
            rows, prompts = draw_rows(problem.rows, self.batch_size, problem.torch_rng), problem.some_prompts()
            if prompts is not problem.prompts:
                prompts = torch.cat([prompts[0], problem.action[rows]]).unique()[None]
            # A softmax over a sample of prompts overstates each one's probability by the inverse of this share.
            share = prompts.shape[1] / problem.n_prompts

            def credited(probs: Tensor) -> Tensor:
                return credit(Batch(problem, rows, prompts, probs if share == 1 else probs * share))

            return problem.obs[rows], prompts, credited

        self.ascend(policy, draw, self.steps_for(problem))
        return policy

    def steps_for(self, problem: Problem) -> int:
        return self.steps or min(3000, max(300, 16 * len(problem.rows) // self.batch_size))

    def prompt_features(self, problem: Problem) -> Tensor:
        """What an embedding policy knows of each prompt."""
        return problem.prompt_features


@dataclass(kw_only=True)
class SentenceLearner(CreditLearner):
    """A method that knows sentences: its embedding policy also sees what each prompt writes for a typical query."""

    def prompt_features(self, problem: Problem) -> Tensor:
        typical = torch.stack([problem.stand_in.mean(query[None], problem.prompts)[0] for query in problem.query[:8]])
        return torch.cat([problem.prompt_features, Standardise.of(typical.mean(0))(typical.mean(0))], 1)
