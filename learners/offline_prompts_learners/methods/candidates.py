"""Which prompts `AutoLearner` lets compete: those that the logs can vouch for."""

import torch
from torch import Tensor

from offline_prompts_learners.data import MANY_PROMPTS, Data
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.models.cloning import fit_clone
from offline_prompts_learners.models.logging_policy import offers_at_least
from offline_prompts_learners.models.reward import FittedModel
from offline_prompts_learners.models.reward.blend import Blend
from offline_prompts_learners.models.reward.interpolated import interpolated
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.sampling import draw_rows
from offline_prompts_learners.policies import FixedPolicy, TorchPolicy

_LOGGED_SENTENCES = 2048  # That an unlogged prompt's sentences are compared with,
_QUERIES = 8  # for this many queries,
_PROMPTS_AT_ONCE = 1024
_USUAL_GAP = 0.9  # and they must be as near as this share of logged sentences are to another.
_SHORTLIST = 2048  # The most prompts to score for each request, where there are many.
_CONTEXTS = 2048  # That the prompts' mean scores are taken over,
_CONTEXTS_IF_MANY = 512  # or fewer, where each costs more.
_SCORES_AT_ONCE = 2**19
_RARE = 0.01  # Of the uniform probability. A logged propensity below it suggests that others are lower still.


def logged_or_alike(data: Data, sentences: SentenceModel | None) -> Tensor:
    """(n_prompts,) of bool: the logged prompts. With a sentence model to trust, also those that write like them."""
    supported = data.counts() > 0
    if sentences is not None and not supported.all():
        logged = sentences.logged(data)[:_LOGGED_SENTENCES]
        usual_gap = torch.cdist(logged, logged).fill_diagonal_(torch.inf).amin(1).quantile(_USUAL_GAP)
        unlogged = torch.where(~supported)[0]
        gaps = [_gaps(sentences.mean(query[None], unlogged[None])[0], logged) for query in data.query[:_QUERIES]]
        supported[unlogged] = torch.stack(gaps).median(0).values <= usual_gap
    return supported


def _gaps(written: Tensor, logged: Tensor) -> Tensor:
    """(k,): from each of the (k, dim) `written` sentences to the nearest logged one."""
    return torch.cat([torch.cdist(part, logged).amin(1) for part in written.split(_PROMPTS_AT_ONCE)])


def ranker(data: Data, model: Blend, candidates: Tensor) -> FittedModel:
    """What a policy orders the `candidates` by: as `model` does, and as quickly as can be."""
    spread_out = data.obs[:: 1 + len(data) // _context_count(data.n_prompts)]
    return interpolated(model.for_ranking(), torch.cat([spread_out[::2], spread_out[1::2]]), candidates)


def mean_scores(data: Data, rng: torch.Generator, model: FittedModel) -> Tensor:
    """(n_prompts,): each prompt's mean prediction over the logged contexts, less the mean of those."""
    total = sum(model(data.obs[part], data.prompts).sum(0) for part in _contexts(data, rng, data.n_prompts))
    mean = torch.as_tensor(total) / _context_count(data.n_prompts)
    return mean - mean.mean()


def shortlist(data: Data, rng: torch.Generator, model: FittedModel, candidates: Tensor, means: Tensor) -> Tensor:
    """The `candidates` that are worth scoring for every request. Of many, those that lead somewhere or on average."""
    if len(candidates) <= MANY_PROMPTS:
        return candidates
    leaders = [
        model(data.obs[part], candidates[None]).topk(_SHORTLIST // _CONTEXTS_IF_MANY).indices.flatten()
        for part in _contexts(data, rng, len(candidates))
    ]
    return candidates[torch.cat([means[candidates].argmax()[None], *leaders]).unique()]


def _context_count(prompts: int) -> int:
    return _CONTEXTS_IF_MANY if prompts > MANY_PROMPTS else _CONTEXTS


def _contexts(data: Data, rng: torch.Generator, prompts: int) -> tuple[Tensor, ...]:
    """A sample of the rows, in parts."""
    return draw_rows(data.rows, _context_count(prompts), rng).split(max(1, _SCORES_AT_ONCE // prompts))


def context_support(study: Study, rng: torch.Generator) -> TorchPolicy | None:
    """A clone of the logging policy, if that may all but never give some contexts a prompt that no rule withholds."""
    data = study.data
    if not study.logging.reads_context:
        return None
    if data.propensity is not None:
        all_open = offers_at_least(data.propensity, len(data.action.unique()))
        if all_open and data.propensity.min() > _RARE / data.n_prompts:
            return None
    clone = fit_clone(data, rng)
    return None if isinstance(clone, FixedPolicy) else clone
