"""Direct Sentence Off-policy gradient, the paper's method."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from offline_prompts.checks import one_of
from offline_prompts_learners import credit, density
from offline_prompts_learners.descent import draw_prompts
from offline_prompts_learners.kernels import Kernel, bandwidth_for, squared_distances
from offline_prompts_learners.problem import Batch, Problem
from offline_prompts_learners.trainer import Credit, SentenceLearner


@dataclass(kw_only=True)
class DSO(SentenceLearner):
    """credit = r_i E K(s_i, s') / pi0(phi(s_i) | x_i), with s' ~ LLM(x_i, a)

    `kernel` is "gaussian" or "uniform". `bandwidth` is in the embeddings' units; by default it is set so that a
    sentence's credit spreads over `share` of the prompts, and is then in `bandwidth_`. `embedding_noise` is the
    standard deviation of noise added to both sentences. `gradient` is "exact", a sum over prompts, or the paper's
    "sampled". `density` is "exact", "monte_carlo" (from `samples` sentences a row) or "network".
    """

    kernel: str = "gaussian"
    bandwidth: float | None = None
    share: float = 0.15
    embedding_noise: float = 0.0
    gradient: str = "exact"
    density: str = "exact"
    samples: int = 100
    clip: float | None = 200.0
    bandwidth_: float = field(default=0.0, init=False, repr=False)

    def credit(self, problem: Problem) -> Credit:
        weight = self.weight(problem)
        return lambda batch: credit.weighted_reward(weight(batch), batch.reward)

    def steps_for(self, problem: Problem) -> int:
        # One sampled prompt a row is a far noisier gradient than the sum over all.
        return self.steps or super().steps_for(problem) * (4 if self.gradient == "sampled" else 1)

    @torch.no_grad()
    def weight(self, problem: Problem) -> Credit:
        """The function from a batch to its clipped kernel weights."""
        one_of("kernel", self.kernel, "gaussian", "uniform")
        one_of("gradient", self.gradient, "exact", "sampled")
        one_of("density", self.density, "exact", "monte_carlo", "network")
        if not (self.bandwidth is None or self.bandwidth > 0) or not 0 < self.share < 1 or self.embedding_noise < 0:
            raise ValueError("bandwidth must be positive, share in (0, 1), and embedding_noise at least 0")
        stand_in = problem.stand_in
        if problem.generator is None:
            # The stand-in puts prompts it knows nothing of at the average sentence. Crowds of them warp the density.
            problem.pool = np.unique(problem.logs.action)
        unit = float(stand_in.outputs.scale[0])
        self.bandwidth_ = self.bandwidth or unit * bandwidth_for(problem, self.share)
        kernel, blur = Kernel(self.kernel, self.bandwidth_ / unit, stand_in.dim), self.embedding_noise / unit
        sentence = problem.sentence + blur * problem.normal(*problem.sentence.shape)

        def log_kernel(rows: Tensor, prompts: Tensor) -> Tensor:
            distance = squared_distances(problem, sentence[rows], rows, prompts)
            return kernel.log_expected(distance, float(stand_in.noise) + blur**2)

        def log_sample(rows: Tensor, action: Tensor) -> Tensor:
            written = problem.write(rows, action) + blur * problem.normal(len(rows), stand_in.dim)
            return kernel.log_expected((written - sentence[rows]).square().sum(1, keepdim=True))

        estimated = None
        if self.density == "monte_carlo":
            estimated = density.by_monte_carlo(problem, lambda *pair: log_sample(*pair).exp(), self.samples)
        elif self.density == "network":
            estimated = density.by_network(problem, lambda *pair: log_sample(*pair).exp(), sentence)

        def log_density(rows: Tensor, prompts: Tensor, logs: Tensor | None = None) -> Tensor:
            if estimated is not None:
                return estimated[rows]
            logging = problem.logging(rows, prompts)
            logs = log_kernel(rows, prompts) if logs is None else logs
            return credit.log_marginal_density(logs, logging / logging.sum(1, keepdim=True))

        def exact(rows: Tensor, prompts: Tensor) -> Tensor:
            logs = log_kernel(rows, prompts)
            return credit.kernel_weight(logs, log_density(rows, prompts, logs))

        def sampled(batch: Batch) -> Tensor:
            place = draw_prompts(batch.probs, problem.torch_rng)
            logs = log_sample(batch.rows, batch.prompts[0, place[:, 0]])
            weight = credit.kernel_weight(logs, log_density(batch.rows, batch.prompts))
            return credit.score_function(place, batch.probs, weight.clamp(max=self.clip or torch.inf))

        if self.gradient == "sampled":
            return sampled
        table = problem.cached(exact)
        return lambda batch: credit.clipped(batch.of(table), batch.probs, self.clip)
