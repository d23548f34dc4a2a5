"""Model selection, by what matters to a policy: how well a reward model tells prompts apart in the same context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offline_prompts.progress import tracked
from offline_prompts_learners.data import Data
from offline_prompts_learners.models.reward import candidates
from offline_prompts_learners.models.reward.blend import Blend, Member
from offline_prompts_learners.models.reward.candidates import Candidate, JointCandidate, Splits, Writers, share_of
from offline_prompts_learners.models.reward.joint_fit import JointFit
from offline_prompts_learners.models.reward.stacking import SIGNIFICANT, HeldOut
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.sampling import assign_folds, draw_rows, hold_out

_REFERENCE_PROMPTS = 24  # A context's level is the mean prediction for this many logged prompts.
_FOLDS = 3
_CROSS_VALIDATED_ROWS = range(2 * _FOLDS, 1600)  # One split of so few would hold out too few to judge by.
_LARGE_LOGS = 20_000  # From here on, a smaller share is enough to hold out.
_HELD_OUT_OF_SMALL = 0.25
_HELD_OUT_OF_LARGE = 0.15
_ANY_EVIDENCE = 2.0  # Standard errors. If no model has so much, nothing has earned the joint model's place.


@dataclass(frozen=True, eq=False)
class Selection:
    """The selected `models`, with their weights as a `Blend` takes them.

    `evidence` has each candidate's t statistic for predicting held-out differences between prompts.
    `sentences_suffice` is whether sentences predict reward, and nothing else about a prompt adds to them.
    `linear` is the joint model, if a network is among the selected. `chances` is as in `JointFit`.
    """

    models: list[Candidate]
    effect: list[float]
    level: list[float]
    reference: Tensor  # (1, k)
    evidence: dict[str, float]
    sentences_matter: bool
    sentences_suffice: bool
    linear: Candidate | None = None
    chances: int = 1

    @torch.no_grad()
    def fit(self, data: Data, rng: torch.Generator, sentences: Writers, rows: Sequence[Tensor]) -> list[Blend]:
        """A blend from each set of `rows`, with the sentence model that is given for it."""
        members = zip(*(model.fit(data, rng, sentences, rows) for model in self.models), strict=True)
        return [Blend(models, self.effect, self.level, self.reference.to(data.device)) for models in members]

    def refine(self, data: Data, rng: torch.Generator, sentences: SentenceModel | None) -> Blend:
        """The blend, fitted on all the data that it was selected on."""
        return self.fit(data, rng, [sentences], [data.rows])[0]

    def __str__(self) -> str:
        pairs = zip(self.models, self.effect, strict=True)
        return " + ".join(f"{model} ({weight / sum(self.effect):.0%})" for model, weight in pairs)


@torch.no_grad()
def select_models(
    data: Data,
    rng: torch.Generator,
    sentences: SentenceModel | None,
    *,
    sentences_only: bool = False,
    progress: bool = False,
) -> Selection:
    """The joint model and any networks that add to it, or else the families that see only sentences, stacked."""
    joint = None if sentences_only else JointFit(data, rng, sentences)
    if joint is None:
        untried = candidates.sentence_families(data, sentences)
    else:
        untried = [JointCandidate(joint), *candidates.simpler(joint, sentences), *candidates.networks(joint)]
    reference = data.action[draw_rows(data.rows, _REFERENCE_PROMPTS, rng)][None]
    splits = _splits(data, rng)
    trials = [one.tried(data, rng, sentences, splits) for one in tracked(untried, "Fitting reward models", progress)]
    tried = [candidate for candidate, _ in trials]
    held_out = _held_out(data, [models for _, models in trials], splits, reference)

    evidence = held_out.t_statistics([])
    chosen = held_out.forward_selection(np.array([one.preference for one in tried]))
    if joint is not None and evidence.max() < _ANY_EVIDENCE:
        chosen = [0]
    on_effect, on_level, constant = held_out.weights(chosen)
    # From standard units to the reward's own, in which the models' levels each include the mean.
    constant = float(data.reward_scaler.scale) * constant + float(data.reward_scaler.mean) * (1 - on_level.sum())
    if joint is not None and chosen == [0]:  # The evidence has scaled it better than one split can.
        on_effect = np.ones(1)
        on_level = np.ones(1)
        constant = 0.0

    matter = suffice = bool(evidence.max() > SIGNIFICANT)
    if joint is not None:
        matter = share_of(joint, candidates.OF_SENTENCES) > 0
        suffice = candidates.sentences_suffice(joint)
    return Selection(
        models=[tried[index] for index in chosen],
        effect=on_effect.tolist(),
        level=[*on_level.tolist(), float(constant)],
        reference=reference,
        evidence=dict(zip(map(str, tried), evidence.tolist(), strict=True)),
        sentences_matter=matter,
        sentences_suffice=suffice,
        chances=1 if joint is None else joint.chances,
        linear=tried[0] if joint is not None and not all(tried[index].preference for index in chosen) else None,
    )


def _splits(data: Data, rng: torch.Generator) -> Splits:
    """One split, or the folds of cross-validation."""
    if len(data) not in _CROSS_VALIDATED_ROWS:
        share = _HELD_OUT_OF_SMALL if len(data) < _LARGE_LOGS else _HELD_OUT_OF_LARGE
        return [hold_out(data.rows, rng, share, data.unit)]
    fold, outside = assign_folds(data.rows, _FOLDS, rng, data.unit)
    return [(train, data.rows[fold == index]) for index, train in enumerate(outside)]


def _held_out(data: Data, trials: list[Sequence[Member]], splits: Splits, reference: Tensor) -> HeldOut:
    """Sentence models predict from the predicted sentence, not the logged one: that is all a policy will have."""

    def predictions(model: Member, rows: Tensor) -> Tensor:
        """(rows, 2): the level, and the prediction for the logged prompt."""
        obs = data.obs[rows]
        both = torch.stack([model(obs, reference).mean(1), model(obs, data.action[rows, None])[:, 0]], 1)
        return model.in_standard_units(both, data)

    held = [rows for _, rows in splits]
    level, logged = _array(torch.stack([torch.cat(list(map(predictions, models, held))) for models in trials])).T
    rows = torch.cat(held)
    return HeldOut(
        reward=_array(data.reward[rows]),
        level=level,
        effect=logged - level,
        weight=np.ones(len(rows)) if data.weight is None else _array(data.weight[rows]),
        unit=None if data.design.unit is None else data.design.unit[rows.cpu().numpy()],
    )


def _array(values: Tensor) -> np.ndarray:
    return values.double().cpu().numpy()
