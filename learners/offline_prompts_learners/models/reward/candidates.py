"""The reward models that are tried on some logs: the joint model, and networks where it suggests that they may add."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from offline_prompts_learners.data import Data
from offline_prompts_learners.models.reward.bilinear import MAX_BILINEAR
from offline_prompts_learners.models.reward.blend import Member
from offline_prompts_learners.models.reward.factors import fit_factors
from offline_prompts_learners.models.reward.families import Bilinear, Family
from offline_prompts_learners.models.reward.fit import FAMILIES, RewardModel, fit_reward, untrained
from offline_prompts_learners.models.reward.joint_fit import JointFit
from offline_prompts_learners.models.reward.levels import find_groupings
from offline_prompts_learners.models.reward.sides import is_plain
from offline_prompts_learners.models.reward.terms import CHANGE, EMBEDDING, MAX_TESTED_PROMPTS, MEAN_SENTENCE, SENTENCE
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.evidence import Variance

Writers = Sequence[SentenceModel | None]
Splits = list[tuple[Tensor, Tensor]]  # (train, held-out) rows

OF_SENTENCES = (SENTENCE, CHANGE, MEAN_SENTENCE)
_PREFER_LINEAR = 1.0  # Standard errors.
_SMALL_BILINEAR = 200  # Weights. Its fit is cubic in them, and the joint model has the same terms.
_BESIDE_SENTENCES = 0.25  # All else about a prompt adds little if it explains less than this share of what they do.
_PRESENT = 0.05  # A term counts as found if the chance that it is absent is below this.
_WORTH_BENDING = 0.01  # The share of variance that context by features must explain, before networks are tried on it.
_FEW_CONTEXTS = 50  # The joint model has a weight for each of so few, with each prompt.
_SAMPLE_ROWS = 2000
_ROWS_FOR_NETWORKS = 1600  # On fewer, a held-out split cannot show that one adds anything.


class Candidate:
    preference = 0.0  # In standard errors. Among near equals, the simplest model extrapolates best.

    def fit(self, data: Data, rng: torch.Generator, sentences: Writers, rows: Sequence[Tensor]) -> Sequence[Member]:
        """A model from each set of `rows`, with the sentence model that is given for it."""
        raise NotImplementedError

    def tried(
        self, data: Data, rng: torch.Generator, sentences: SentenceModel | None, splits: Splits
    ) -> tuple["Candidate", Sequence[Member]]:
        """A model from each split, after the candidate as it should be fitted from then on."""
        return self, self.fit(data, rng, [sentences] * len(splits), [train for train, _ in splits])


@dataclass(frozen=True, eq=False)
class JointCandidate(Candidate):
    tuned: JointFit
    preference = _PREFER_LINEAR

    def fit(self, data: Data, rng: torch.Generator, sentences: Writers, rows: Sequence[Tensor]) -> Sequence[Member]:
        return (self.tuned if self.tuned.data is data else JointFit(data, rng, sentences[-1])).models(rows, sentences)

    def __str__(self) -> str:
        return "joint linear model"


class FactorsCandidate(Candidate):
    def fit(self, data: Data, rng: torch.Generator, sentences: Writers, rows: Sequence[Tensor]) -> Sequence[Member]:
        groupings = find_groupings(data)
        return [fit_factors(data, rng, one, groupings, own) for one, own in zip(sentences, rows, strict=True) if one]

    def __str__(self) -> str:
        return "factors on sentence"


@dataclass(frozen=True, eq=False)
class FamilyCandidate(Candidate):
    """Once it has been tried, `settings` have the number of steps that a network took to reach `start`."""

    settings: RewardModel
    start: Family | None = None
    preference: float = 0.0

    def fit(self, data: Data, rng: torch.Generator, sentences: Writers, rows: Sequence[Tensor]) -> Sequence[Member]:
        """On all the rows, a network goes on from its trial, for speed."""
        return [
            fit_reward(data, rng, self.settings, one, own, start=self.start if own is data.rows else None)
            for one, own in zip(sentences, rows, strict=True)
        ]

    def tried(
        self, data: Data, rng: torch.Generator, sentences: SentenceModel | None, splits: Splits
    ) -> tuple[Candidate, Sequence[Member]]:
        # Stopping on a few rows flatters a network there, so in cross-validation it sets aside rows of its own.
        models = [
            fit_reward(data, rng, self.settings, sentences, train, held_out=held_out if len(splits) == 1 else None)
            for train, held_out in splits
        ]
        return replace(self, settings=replace(self.settings, steps=max(models[-1].steps, 1)), start=models[-1]), models

    def __str__(self) -> str:
        return str(self.settings)


def sentence_families(data: Data, sentences: SentenceModel | None) -> list[Candidate]:
    """Each family, over the sentence alone."""
    settings = [RewardModel(family, "sentence") for family in FAMILIES]
    return [
        FamilyCandidate(one, preference=_PREFER_LINEAR * (one.family == "bilinear"))
        for one in settings
        if not _too_large(untrained(data, one, sentences))
    ]


def simpler(joint: JointFit, sentences: SentenceModel | None) -> list[Candidate]:
    """Context by sentence alone, if that is all that the joint model found. Its other terms then only add noise."""
    settings = RewardModel("bilinear", "sentence")
    found = share_of(joint, (SENTENCE, CHANGE), with_context=True)
    if joint.groupings or found <= _WORTH_BENDING or not sentences_suffice(joint):
        return []
    too_large = _too_large(untrained(joint.data, settings, sentences), _SMALL_BILINEAR)
    return [] if too_large else [FamilyCandidate(settings, preference=2 * _PREFER_LINEAR)]


def sentences_suffice(joint: JointFit) -> bool:
    """Whether sentences predict reward, and nothing else about a prompt adds much to them."""
    return share_of(joint, (EMBEDDING, "identity")) < _BESIDE_SENTENCES * share_of(joint, OF_SENTENCES)


def networks(joint: JointFit) -> list[Candidate]:
    """The joint model bends with one or two features of the context, and is linear in those of the prompt."""
    data = joint.data
    if len(data) < _ROWS_FOR_NETWORKS:
        return []
    if share_of(joint, (SENTENCE, CHANGE), with_context=True) > _WORTH_BENDING:
        found: list[Candidate] = [FamilyCandidate(RewardModel("mlp", "sentence"))]
        if any(one.name == "user" for one in joint.groupings):  # Users recur, so each has a taste to learn.
            found += [FactorsCandidate(), FamilyCandidate(RewardModel("towers", "sentence"))]
        return found
    # Context and prompt may also interact in a way of which no linear term sees anything.
    plain = data.obs[:_SAMPLE_ROWS, is_plain(data)]
    if plain.shape[1] < 2 or len(plain.unique(dim=0)) <= _FEW_CONTEXTS:
        return []
    if joint.rewards.original is not None:  # Held-out rows would repeat the others, and reward learning by heart.
        return []
    many = data.n_prompts > MAX_TESTED_PROMPTS and data.prompt_features.shape[1]
    return [FamilyCandidate(RewardModel("mlp", "embedding") if many else RewardModel("towers", "prompt"))]


def share_of(joint: JointFit, reads: Collection[str], with_context: bool = False) -> float:
    """Of the rewards' variance, in the terms that were surely found and that read one of those things of a prompt.

    `with_context` leaves out those for everyone, and those of texts, which a network could only learn by heart.
    """
    return sum(
        share
        for term, share in zip(joint.terms, joint.shares, strict=True)
        if term.reads in reads
        and _is_found(term.variance)
        and (term.context.name in ("user", "query") or not with_context)
    )


def _is_found(variance: Variance) -> bool:
    """A term that is never absent must have outgrown its prior instead."""
    return variance.absent < _PRESENT if variance.prior_absent else variance.log_factor > variance.spread


def _too_large(model: Family, weights: int = MAX_BILINEAR) -> bool:
    return isinstance(model, Bilinear) and model.weight.numel() > weights
