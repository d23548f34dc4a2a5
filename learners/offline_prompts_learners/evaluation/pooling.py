"""Where too few rows took a policy's own prompts: weights that let rows with similar prompts speak for them.

Such weights measure a blurred policy. What the real one adds to that is extrapolated along a line: its lead in some
score, times the slope of reward on that score in the logs.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.evaluation.models import Models
from offline_prompts_learners.evaluation.noise import Noise
from offline_prompts_learners.evaluation.row_policy import ByRows
from offline_prompts_learners.evaluation.target import Choices, TargetPolicy
from offline_prompts_learners.evaluation.terms import Terms
from offline_prompts_learners.weights.density import Neighbours
from offline_prompts_learners.weights.kernel import KernelWeights, kernel_weight
from offline_prompts_learners.weights.similarity import Kernel, SentenceMetric

_SQUARE_ROWS = 2000  # A weight's expected square is averaged over at least this many rows,
_SQUARE_CHUNKS = 4  # in at least this many chunks.
_WIDEST_SHARE = 0.25  # Of the prompts. A policy blurred over more has little of its gain left to measure.
_WIDEST = 2048  # Sorting more prompts for every row would be slow.


def pool_by_rank(plain: Terms, policy: TargetPolicy, scores: ByRows, data: Data, models: Models) -> list[Terms]:
    """Narrowest first: the greedy choice is spread over the 2, 4, 8... prompts with the best `scores`."""
    sizes = 2 ** np.arange(1, max(1, int(np.log2(min(_WIDEST_SHARE * data.n_prompts, _WIDEST)))) + 1)
    places = torch.as_tensor(sizes.clip(max=data.n_prompts) - 1, device=data.device)
    propensity = models.study().propensity

    def measure(choices: Choices) -> Tensor:
        rows = choices.rows
        score = to_tensor(scores(rows.cpu().numpy()), data.device)
        logging = models.logging()(rows, data.prompts) * score.isfinite()
        top, prompts = score.topk(int(places[-1]) + 1)
        top = top.nan_to_num(neginf=0)
        score = score.nan_to_num(neginf=0)
        # Evenly, but no more on a prompt than the logging policy put there, so that no weight is heavy.
        chance = logging.gather(1, prompts)
        mass = chance.clamp(max=1 / data.n_prompts)
        total = mass.cumsum(1)[:, places]

        def blurred(values: Tensor) -> Tensor:
            """(sizes, b), or the first choice's own where the logs took none of the prompts."""
            return torch.where(total > 0, (mass * values).cumsum(1)[:, places] / total, values[:, :1]).T

        weight = (prompts == data.action[rows, None]) / propensity[rows, None]
        predicted = models.calibrated_reward()(rows, prompts)
        usual = (logging * score).sum(1) / logging.sum(1).clamp_min(torch.finfo(logging.dtype).tiny)
        logged = data.action[rows, None]
        centred = ((score.gather(1, logged) - usual[:, None]) * (logging.gather(1, logged) > 0))[:, 0]
        return torch.stack(
            [
                blurred(weight) - weight[:, 0],
                (blurred(torch.where(chance > 0, mass / chance, 0)) / total.T).nan_to_num(nan=0, posinf=0),
                blurred(predicted) - predicted[:, 0],
                top[:, 0] - blurred(top),
                centred.expand(len(places), -1),
                choices.probs.amax(1).expand(len(places), -1),
            ]
        )

    weight_change, square, predicted_change, lead, centred, likeliest = policy.by_row(measure)
    greedy = np.minimum(1 - policy.on_rows.epsilon, likeliest[0])  # (n,): the first choice's own share
    slope = _slope(data, centred[0])
    scale = float(data.reward_scaler.scale)
    # What is peculiar to each prompt averages out over many first choices, and not over one.
    peculiar = Noise.of(plain.residual, data.logs.action, span=0.0).between if policy.on_rows.single else 0.0
    return [
        replace(
            plain,
            direct=plain.direct + greedy * (scale * predicted_change[size] + slope * lead[size]),
            weight=(plain.weight + greedy * weight_change[size]).clip(0),
            expected_square=greedy**2 * square[size],
            extrapolated=abs(slope * (greedy * lead[size]).mean()),
            unexplained=greedy.mean() ** 2 * peculiar,
            method="ranked_dr",
        )
        for size in range(len(sizes))
    ]


def pool_by_sentence(policy: TargetPolicy, data: Data, models: Models) -> list[tuple[np.ndarray, float]]:
    """Narrowest first: DSO's (n,) weights, each with its expected square."""
    sentences = models.sentences()
    kernels = models.sentence_kernels()
    reference = models.reference_prompts()
    metric = SentenceMetric(sentences, data.query, sentences.logged(data))
    weights = KernelWeights(kernels[0], metric, models.logging(), reference)

    def weigh(choices: Choices) -> Tensor:
        return torch.stack([choices.mean(one) for one in weights.at_each_of(kernels, choices.rows, choices.prompts)])

    stride = max(1, min(len(policy.chunks) // _SQUARE_CHUNKS, len(policy.data) // _SQUARE_ROWS))
    squares = [
        _expected_squares(policy.choices(chunk), weights, kernels, reference)
        for chunk in range(0, len(policy.chunks), stride)
    ]
    return list(zip(policy.by_row(weigh), torch.cat(squares, 1).mean(1).tolist(), strict=True))


def extrapolate_kernels(plain: Terms, policy: TargetPolicy, data: Data, models: Models) -> list[Terms]:
    """Narrowest first: the doubly robust `plain` with DSO's weights. The score is the reward model's prediction."""
    predicted = data.in_reward_units(models.calibrated_reward().logged())
    plain = replace(plain, residual=data.logs.reward - predicted)
    reference = models.reference_prompts()

    def usual(choices: Choices) -> Tensor:
        logging = models.logging()(choices.rows, reference)
        total = logging.sum(1).clamp_min(torch.finfo(logging.dtype).tiny)
        return (logging * models.calibrated_reward()(choices.rows, reference)).sum(1) / total

    slope = _slope(data, predicted - data.in_reward_units(policy.by_row(usual)))
    pooled = []
    for weight, square in pool_by_sentence(policy, data, models):
        lead = np.average(plain.direct - predicted, weights=weight) if weight.any() else 0.0
        blurred = replace(plain, weight=weight, expected_square=square, method="kernel_dr")
        pooled.append(replace(blurred, direct=plain.direct + (slope - 1) * lead, extrapolated=abs(slope * lead)))
    return pooled


def _slope(data: Data, centred: np.ndarray) -> float:
    """Of reward on a score. The (n,) logged scores are `centred` in each context, so only chance moves them."""
    weighted = data.row_weight * centred
    square = float(weighted @ centred)
    return float(weighted @ (data.logs.reward - data.logs.reward.mean())) / square if square else 0.0


@torch.no_grad()
def _expected_squares(choices: Choices, weights: KernelWeights, kernels: list[Kernel], reference: Tensor) -> Tensor:
    """(kernels, b): what the weight that comes from the policy's likeliest prompt should square to, on average."""
    rows = choices.rows
    probability, place = choices.probs.max(1, keepdim=True)
    likeliest = choices.prompts.expand(len(rows), -1).gather(1, place)
    neighbours = Neighbours.of(weights.metric.around(rows, likeliest), weights.logging, rows, likeliest, reference)
    squares = []
    for kernel in kernels:
        weight = probability * kernel_weight(kernel.log_expected(neighbours.distance), neighbours.log_density(kernel))
        square = (neighbours.probability * weight * weight).sum(1)
        squares.append(square.clamp(max=len(weights.logging.data)))  # No row can count for more than all of them.
    return torch.stack(squares)
