"""The default learner: it needs no tuning, and says whether its policy is worth shipping."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from offline_prompts.bandit import Generator
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.blending import Choice, all_candidates, choose
from offline_prompts_learners.cloning import reaches
from offline_prompts_learners.descent import draw_rows
from offline_prompts_learners.estimates import Estimate, Evaluator
from offline_prompts_learners.policies import MANY_PROMPTS, EpsilonGreedyPolicy, FixedPolicy, TorchPolicy
from offline_prompts_learners.problem import Problem
from offline_prompts_learners.reward_networks import Blend

MIN_ROWS, MAX_TEST_ROWS = 20, 100_000
_SHORTLIST = 2048


@dataclass(frozen=True)
class Report:
    """What `AutoLearner` chose, and how its policy did on test rows that played no part in fitting or choosing.

    `verdict` is "better", "unclear" or "worse" than the logging policy. `evidence` has each candidate's t statistic.
    """

    verdict: str
    choice: str
    gain: Estimate
    value: Estimate
    logging_value: float
    best_single: int
    gain_over_best_single: Estimate
    sentences_matter: bool
    evidence: dict[str, float]
    explores: bool
    propensities_estimated: bool
    train_rows: int
    test_rows: int

    def __str__(self) -> str:
        gain = f"{self.gain.value:+.3g} ({self.gain.lower:+.3g} to {self.gain.upper:+.3g})"
        return f"{self.verdict}: gain over the logging policy {gain}, by {self.choice}"


@dataclass(kw_only=True)
class AutoLearner:
    """Blends the sentence-based and prompt-based reward models that the logs bear out, and takes their best prompt.

    Only prompts that the logs support compete. `test_fraction` of the rows, at most 100,000, are kept for `report_`,
    which describes the very policy that is returned: nothing is refitted on them. `explore` is that policy's
    probability of taking a uniform prompt instead.
    """

    seed: int = 0
    test_fraction: float = 0.25
    explore: float = 0.0
    generator_calls: int | None = None
    device: str = "cpu"
    progress: bool = False
    report_: Report = field(init=False, repr=False)

    def fit(self, logs: LoggedDataset, generator: Generator | None = None) -> EpsilonGreedyPolicy:
        if len(logs) < MIN_ROWS:
            raise ValueError(f"the logs have {len(logs)} rows, and learning needs at least {MIN_ROWS}")
        return self.fit_and_test(*logs.split(min(self.test_fraction, MAX_TEST_ROWS / len(logs)), self.seed), generator)

    @torch.no_grad()
    def fit_and_test(
        self, train: LoggedDataset, test: LoggedDataset, generator: Generator | None = None
    ) -> EpsilonGreedyPolicy:
        """As `fit`, on a split of your own, such as by time."""
        problem = Problem(train, generator, self.seed, self.device, self.generator_calls)
        choice = choose(problem, all_candidates(problem), self.progress)
        model = choice.refined(problem)
        candidates, best_single = _shortlist(problem, model.ranking(), _supported(problem, choice))
        policy = EpsilonGreedyPolicy(model.ranking(), self.explore, candidates, _context_support(problem))

        evaluator = Evaluator(test, reward_model=model, seed=self.seed, device=self.device)
        evaluator.choice = choice
        single = FixedPolicy((problem.prompts[0] == best_single).float())
        gain = evaluator.gain(policy)
        self.report_ = Report(
            verdict=gain.verdict if evaluator.explores else "unclear",
            choice=str(choice),
            gain=gain,
            value=evaluator.value(policy),
            logging_value=float(test.reward.mean()),
            best_single=best_single,
            gain_over_best_single=evaluator.gain(policy, single),
            sentences_matter=choice.sentences_matter,
            evidence=choice.evidence,
            explores=evaluator.explores,
            propensities_estimated=test.propensity is None and test.logging_policy is None,
            train_rows=len(train),
            test_rows=len(test),
        )
        return policy


def _supported(problem: Problem, choice: Choice) -> Tensor:
    """The logged prompts. If sentences alone explain reward, also those that the generator shows to write alike."""
    logged = problem.action.bincount(minlength=problem.n_prompts) > 0
    if problem.generator is None or not choice.sentences_suffice or logged.all():
        return torch.where(logged)[0]
    seen, unseen = problem.sentence[:2048], torch.where(~logged)[0]
    usual = torch.cdist(seen, seen).fill_diagonal_(torch.inf).amin(1).quantile(0.9)
    gaps = [
        torch.cat(
            [
                torch.cdist(part, seen).amin(1)
                for part in problem.stand_in.mean(query[None], unseen[None])[0].split(1024)
            ]
        )
        for query in problem.query[:8]
    ]
    logged[unseen] = torch.stack(gaps).median(0).values <= usual
    return torch.where(logged)[0]


def _shortlist(problem: Problem, model: Blend, candidates: Tensor) -> tuple[Tensor, int]:
    """The prompts worth scoring for every request, and the one that is best on average."""
    many = len(candidates) > MANY_PROMPTS
    rows = draw_rows(problem.rows, 512 if many else 2048, problem.torch_rng)
    mean, leaders = problem.obs.new_zeros(len(candidates)), []
    for part in rows.split(max(1, 2**19 // len(candidates))):
        scores = model(problem.obs[part], candidates[None])
        mean += scores.sum(0)
        leaders.append(scores.topk(_SHORTLIST // len(rows) if many else 1).indices.flatten())
    best = mean.argmax()[None]
    return candidates[torch.cat([best, *leaders]).unique()] if many else candidates, int(candidates[best])


def _context_support(problem: Problem) -> TorchPolicy | None:
    """A clone of the logging policy, if that policy seems to withhold prompts from some contexts."""
    if reaches(problem.logs, len(problem.action.unique())) and problem.propensity.min() > 0.01 / problem.n_prompts:
        return None
    policy = problem.logging.clone()
    return None if isinstance(policy, FixedPolicy) else policy
