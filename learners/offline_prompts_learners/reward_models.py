"""Fitting reward models."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from offline_prompts.bandit import Generator, chunks
from offline_prompts.checks import one_of
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.descent import draw_rows, fit_network, hold_out, shuffled
from offline_prompts_learners.modules import with_one
from offline_prompts_learners.policies import MANY_PROMPTS
from offline_prompts_learners.problem import Problem
from offline_prompts_learners.reward_networks import MLP, Bilinear, Family, Features, FittedModel, Towers
from offline_prompts_learners.ridge import ridge

_FAMILIES = {"bilinear": Bilinear, "mlp": MLP, "towers": Towers}
MAX_BILINEAR = 4096  # Weights of a bilinear model, whose fit is cubic in them.


@dataclass(frozen=True)
class RewardModel:
    """How to model reward: a `family` ("bilinear", "mlp" or "towers") over the context and a `view` of the prompt.

    The view is the "embedding" of the prompt, the "prompt" (its embedding and its identity), the "sentence", or
    "both". Rewards of 0 and 1 get a logistic link. A `conservative` model lowers each prompt's prediction by that many
    standard deviations of reward, over the root of one plus the prompt's logged count. Networks stop on held-out
    rows unless given `steps`.
    """

    family: str = "mlp"
    view: str = "embedding"
    conservative: float = 0.0
    steps: int | None = None

    def __post_init__(self) -> None:
        one_of("family", self.family, *_FAMILIES)
        one_of("view", self.view, "embedding", "prompt", "sentence", "both")

    def __str__(self) -> str:
        return f"{self.family} on {'sentence and prompt' if self.view == 'both' else self.view}"

    def fit(
        self, logs: LoggedDataset, generator: Generator | None = None, seed: int = 0, device: str = "cpu"
    ) -> FittedModel:
        problem = Problem(logs, generator, seed, device)
        return self.solve(problem, problem.rows)[0]

    @torch.no_grad()
    def solve(
        self, problem: Problem, rows: Tensor, held_out: Tensor | None = None, start: FittedModel | None = None
    ) -> tuple[FittedModel, "RewardModel"]:
        """The model fitted on `rows`, and these settings with the number of steps that it took.

        A network that is given a `start` goes on from it, for a quarter of `steps`.
        """
        model, steps = self.untrained(problem), self.steps
        if isinstance(model, Bilinear):
            # Users may respond to the whole sentence, or to what the prompt changed in it. The better fit decides.
            rival: Any = self.untrained(problem, centred=True)
            models = [model, rival] if model.stand_in and problem.query.shape[1] else [model]
            errors = [_fit_bilinear(one, problem, rows) for one in models]
            model = models[errors.index(min(errors))]
        elif isinstance(start, Family) and steps is not None:
            model.trained_part().load_state_dict(start.trained_part().state_dict())
            _fit_network(model, problem, rows, None, steps // 4, fresh=nn.Module())
        else:
            if steps is None and held_out is None:
                rows, held_out = hold_out(rows, problem.torch_rng)
            steps = _fit_network(model, problem, rows, held_out, steps)
        count = problem.action[rows].bincount(minlength=problem.n_prompts)
        model.penalty = self.conservative * problem.rewards.scale / (1 + count).sqrt()
        return model.requires_grad_(False), replace(self, steps=steps)

    def untrained(self, problem: Problem, centred: bool = False) -> Family:
        embedding = problem.prompt_features[:, :0] if self.view == "sentence" else problem.prompt_features
        stand_in = problem.stand_in if self.view in ("sentence", "both") else None
        features = Features(embedding, stand_in, centred)
        # With no embedding, identity is all there is to know of a prompt.
        ids = (self.view in ("prompt", "both") and problem.n_prompts <= MANY_PROMPTS) or not features.dim
        rewards = None if problem.logs.reward_type == "binary" else problem.rewards
        family = _FAMILIES[self.family]
        return family(problem.inputs, problem.user_dim, features, rewards, ids).to(problem.device)


def _sentence_and_target(model: Family, problem: Problem, rows: Tensor) -> tuple[Tensor | None, Tensor]:
    target = problem.reward[rows] if model.rewards else (problem.reward[rows] > 0).float()
    return problem.sentence[rows, None] if model.features.stand_in else None, target


def _fit_network(
    model: Family, problem: Problem, rows: Tensor, held_out: Tensor | None, steps: int | None, **options: Any
) -> int:
    error = nn.functional.mse_loss if model.rewards else nn.functional.binary_cross_entropy_with_logits
    reference = problem.action[draw_rows(rows, 12, problem.torch_rng)][None]

    def loss(rows: Tensor) -> Tensor:
        sentence, target = _sentence_and_target(model, problem, rows)
        return error(model.score(problem.obs[rows], problem.action[rows, None], sentence)[:, 0], target)

    def judge(rows: Tensor) -> Tensor:
        # A network overfits the context's part of the reward long before it has learned the prompt's, and only the
        # latter moves a policy. So once that shows at all, it counts for most.
        obs, sentence = problem.obs[rows], _sentence_and_target(model, problem, rows)[0]
        level = model(obs, reference).mean(1)
        effect = model(obs, problem.action[rows, None], sentence)[:, 0] - level
        rest = problem.rewards.undo(problem.reward[rows]) - level
        agreement = torch.cosine_similarity(effect - effect.mean(), rest - rest.mean(), 0, 1e-30)
        return (1 - agreement.clamp(min(0.9, 2 / len(rows) ** 0.5), 0.9999) ** 2).log() + 0.1 * loss(rows).log()

    trained = model.trained_part()
    return fit_network(trained, loss, rows, held_out, problem.torch_rng, steps, judge=judge, plateau=14, **options)


def bilinear_groups(user_dim: int, query_dim: int, feature_dim: int) -> Tensor:
    """Weights share a penalty by kind: (user, query or 1) times (features or 1)."""
    side = torch.tensor([0] * user_dim + [1] * query_dim + [2])
    return (2 * side[:, None] + torch.tensor([0] * feature_dim + [1])).flatten()


def _fit_bilinear(model: Bilinear, problem: Problem, rows: Tensor) -> float:
    """Ridge regression, or for clicks a few Newton steps that are each one. Returns the squared error."""
    size, device = model.weight.numel(), problem.device
    if size > MAX_BILINEAR:
        raise ValueError(f"a bilinear model would have {size} weights, over {MAX_BILINEAR}: use another family")
    obs, action = problem.obs[rows], problem.action[rows, None]
    sentence, target = _sentence_and_target(model, problem, rows)
    context = with_one(problem.inputs(obs))
    seen = [
        model.features(obs[part, problem.user_dim :], action[part], None if sentence is None else sentence[part])
        for part in chunks(len(rows), 256)
    ]
    features = with_one(torch.cat(seen)[:, 0])
    noise = None if model.rewards else 1.0
    prior = 0.0 if model.rewards else float(((target.sum() + 0.5) / (len(target) + 1)).logit())
    model.weight[-1, -1] = prior

    def working_response() -> tuple[Tensor, Tensor, Tensor]:
        score = ((context @ model.weight) * features).sum(1)
        if model.rewards:
            return score, target - score, torch.ones_like(score)
        rate = score.sigmoid().clamp(1e-3, 1 - 1e-3)
        return score, (target - rate) / (rate * (1 - rate)), (rate * (1 - rate)).sqrt()

    group, posterior = bilinear_groups(problem.user_dim, problem.query.shape[1], model.features.dim).to(device), None
    for _ in range(1 if model.rewards else 4):
        score, step, root = working_response()
        response = (score - prior + step) * root
        gram, moment = obs.new_zeros(1, size, size, dtype=torch.double), obs.new_zeros(1, size, dtype=torch.double)
        for part in chunks(len(rows), size // 8):
            design = ((context[part] * root[part, None])[:, :, None] * features[part, None]).flatten(1)
            gram += design.T @ design
            moment += response[part] @ design
        square, rounds = float(response.double().square().sum()), 8 if model.rewards else 3
        posterior = ridge(gram, moment, square, len(rows), group, noise=noise, start=posterior, rounds=rounds)
        model.weight.copy_(posterior.mean.view_as(model.weight))
        model.weight[-1, -1] += prior
    _, step, root = working_response()
    if model.ids and model.own.numel() * context.shape[1] <= 2**24:
        design, response = context * root[:, None], step * root
        parts = action[:, 0].argsort().split(action[:, 0].bincount(minlength=problem.n_prompts).tolist())
        gram = torch.stack([design[part].T @ design[part] for part in parts])
        moment = torch.zeros_like(model.own).index_add_(0, action[:, 0], design * response[:, None])
        group = bilinear_groups(problem.user_dim, problem.query.shape[1], 0).to(device)
        model.own.copy_(ridge(gram, moment, float(response.square().sum()), len(rows), group, noise=noise).mean)
    return float((step * root**2).square().sum())


class Solver(Protocol):
    def solve(self, problem: Problem, rows: Tensor) -> tuple[FittedModel, object]: ...


class CrossFitted:
    """Scores each row of a problem by a model that was not fitted on it. Results are in the reward's own units."""

    def __init__(self, problem: Problem, models: list[FittedModel], fold: Tensor | None = None) -> None:
        self.problem, self.models = problem, models
        self.fold = torch.zeros_like(problem.rows) if fold is None else fold

    @classmethod
    def of(cls, problem: Problem, settings: Solver, folds: int = 2) -> "CrossFitted":
        fold = shuffled(len(problem.rows), problem.torch_rng, problem.device) % folds
        parts = [problem.rows[(fold != index) | (len(fold) < folds)] for index in range(folds)]
        return cls(problem, [settings.solve(problem, rows)[0] for rows in parts], fold)

    @torch.no_grad()
    def __call__(
        self, rows: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        values = self.problem.obs.new_empty(len(rows), prompts.shape[1])
        for index, model in enumerate(self.models):
            inside = self.fold[rows] == index
            if inside.any():
                own = prompts if len(prompts) == 1 else prompts[inside]
                values[inside] = model(
                    self.problem.obs[rows[inside]], own, None if sentence is None else sentence[inside], jitter
                )
        return values

    def logged(self) -> Tensor:
        """(n,) predictions for the logged prompts, from the logged sentences if the models read sentences."""
        problem = self.problem
        reads = self.models[0].stand_in is not None
        return self(problem.rows, problem.action[:, None], problem.sentence[:, None] if reads else None)[:, 0]
