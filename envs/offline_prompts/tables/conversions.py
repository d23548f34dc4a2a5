"""`LoggedDataset` to and from other libraries' dictionaries, and to a plain table."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.bandit import Contexts
from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.features import DEFAULT_ENCODER, Feature
from offline_prompts.text.cached_encoder import CachedEncoder

# Each of our fields, with the paper's key for it and then the key in the authors' code, if that differs.
_AUTHORS = {
    "user_id": ("user_id",),
    "item_id": ("item_id",),
    "user": ("context",),
    "action": ("action",),
    "propensity": ("action_choice_probability", "action_choice_prob"),
    "expected_reward": ("expected_reward",),
    "reward": ("reward",),
}
_LIKE_PROPENSITIES = re.compile(r"prob(s|as?|abilit(y|ies))?(_|$)|propensit|pscore", re.IGNORECASE)


def context_columns(rows: LoggedDataset | Contexts) -> dict[str, Any]:
    numbered = {f"query_{at}": values for at, values in enumerate(rows.query.T)}
    query = numbered if rows.query_text is None else {"query": rows.query_text}
    return {f"user_{at}": values for at, values in enumerate(rows.user.T)} | query


def to_table(logs: LoggedDataset) -> pd.DataFrame:
    """The logs as a team would have them: texts where there are any, and nothing that only a simulator knows."""
    columns = {"user_id": logs.user_id, **context_columns(logs)}
    prompt = logs.action if logs.prompt_text is None else np.array(logs.prompt_text, object)[logs.action]
    columns |= {"prompt": prompt, "sentence": logs.sentence, "reward": logs.reward, "propensity": logs.propensity}
    columns["time"] = logs.time
    if logs.allowed is not None:
        names = np.array(logs.prompt_text or range(logs.n_prompts), object)
        columns["allowed"] = [json.dumps(names[row].tolist()) for row in logs.allowed]
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})


def to_open_bandit(logs: LoggedDataset) -> dict[str, Any]:
    """Open Bandit Pipeline's `bandit_feedback`, for one position."""
    return {
        "n_rounds": len(logs),
        "n_actions": logs.n_prompts,
        "context": logs.obs,
        "action_context": logs.prompt_embedding,
        "action": logs.action,
        "position": None,
        "reward": logs.reward,
        "pscore": logs.propensity,
    }


def from_open_bandit(feedback: Mapping[str, Any], query_dim: int = 0) -> LoggedDataset:
    """The last `query_dim` columns of `context` become the query. Several positions join the user's features."""
    _needs(feedback, "n_actions", "context", "action", "reward")
    context = np.asarray(feedback["context"])
    position = feedback.get("position")
    propensity = feedback.get("pscore")
    if propensity is None and feedback.get("pi_b") is not None:  # The whole policy: (rounds, actions, positions).
        slot = 0 if position is None else position
        propensity = np.asarray(feedback["pi_b"])[np.arange(len(context)), feedback["action"], slot]
    if propensity is None:
        _refuse_unread_propensities(feedback, "pscore")
    user, query = np.split(context, [context.shape[1] - query_dim], axis=1)
    if position is not None and len(slots := np.unique(position)) > 1:
        user = np.c_[user, np.asarray(position)[:, None] == slots]
    embedding = feedback.get("action_context")
    if embedding is not None and len(embedding) != feedback["n_actions"]:
        raise ValueError(f"action_context has {len(embedding)} rows, but n_actions is {feedback['n_actions']}")
    return LoggedDataset(
        user=user,
        query=query,
        action=feedback["action"],
        reward=feedback["reward"],
        propensity=propensity,
        prompt_embedding=np.zeros((feedback["n_actions"], 0)) if embedding is None else embedding,
    )


def to_logged_feedback(logs: LoggedDataset) -> tuple[dict[str, Any], dict[str, Any]]:
    """The paper's `logged_feedback` and `meta_data`, with arrays and lists of strings.

    Where Appendix F.1.3 and the authors' code name a key differently, it is given under both names.
    """
    feedback = {key: getattr(logs, field) for field, keys in _AUTHORS.items() for key in keys}
    feedback["query"] = logs.query if logs.query_text is None else logs.query_text.tolist()
    feedback["sentence"] = logs.sentence_embedding if logs.sentence is None else logs.sentence.tolist()
    feedback["auxiliary_output"] = logs.sentence_embedding
    return feedback, {
        "size": len(logs),
        "reward_type": logs.reward_type,
        "reward_std": logs.reward_std,
        "action_list": logs.prompt_embedding if logs.prompt_text is None else logs.prompt_text,
        "candidate_prompts": logs.prompt_text,
        "prompt_embeddings": logs.prompt_embedding,
    }


def from_logged_feedback(
    feedback: Mapping[str, Any], meta_data: Mapping[str, Any], encoder: str = DEFAULT_ENCODER
) -> LoggedDataset:
    """Takes the keys of the paper's Appendix F.1.3, and those that the authors' code writes.

    Queries, sentences and prompts may each be vectors or strings. Strings are encoded with `encoder`, unless the
    dictionaries have their embeddings too.
    """
    _needs(feedback, "action", "reward")
    encode = CachedEncoder(encoder, declared=True)

    def vectors_and_texts(values: Any, embedding: Any) -> tuple[Any, Sequence[str] | None]:
        if values is None:
            return embedding, None
        if not isinstance(next(iter(values), None), str):
            return values, None
        if embedding is None:
            column = pd.Series(list(values))
            embedding = Feature.fit(column, "text", encode).table(column, encode)
        return embedding, list(values)

    def embedding_by_id(table: str, ids: Any) -> Any:
        embeddings = _first(meta_data, table)
        return None if embeddings is None or ids is None else np.asarray(embeddings)[np.asarray(ids)]

    fields = {field: _first(feedback, *keys) for field, keys in _AUTHORS.items()}
    if fields["propensity"] is None:
        _refuse_unread_propensities(feedback, "action_choice_prob")
    if fields["user"] is None:
        fields["user"] = embedding_by_id("user_embeddings", fields["user_id"])
    fields["query"], fields["query_text"] = vectors_and_texts(
        _first(feedback, "query"), embedding_by_id("item_embeddings", fields["item_id"])
    )
    fields["sentence_embedding"], fields["sentence"] = vectors_and_texts(
        _first(feedback, "sentence", "auxiliary_output"),
        None if feedback.get("sentence") is None else _first(feedback, "auxiliary_output"),
    )
    fields["prompt_embedding"], fields["prompt_text"] = vectors_and_texts(
        _first(meta_data, "action_list", "candidate_prompts"), _first(meta_data, "prompt_embeddings")
    )
    _needs({"context": fields["user"], "query": fields["query"]}, "context", "query")
    if fields["prompt_embedding"] is None:
        raise ValueError("meta_data has no 'action_list', 'candidate_prompts' or 'prompt_embeddings'")
    return LoggedDataset(**fields, reward_std=meta_data.get("reward_std"))


def _first(mapping: Mapping[str, Any], *keys: str) -> Any:
    """The value under the first of `keys` that has one, with a tensor as an array."""
    values: Any = next((mapping[key] for key in keys if mapping.get(key) is not None), None)
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def _needs(mapping: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if mapping.get(key) is None:
            raise ValueError(f"the dictionary has no {key!r}")


def _refuse_unread_propensities(mapping: Mapping[str, Any], expected: str) -> None:
    """Propensities under another name would otherwise be dropped, and estimated in their place."""
    for key, values in mapping.items():
        if values is not None and _LIKE_PROPENSITIES.search(str(key)):
            raise ValueError(f"{key!r} looks like propensities, which belong under {expected!r}: move or remove it")
