"""`LoggedDataset` to and from other libraries' dictionaries, and to a plain table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.bandit import Contexts
from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.features import DEFAULT_ENCODER, Encodings, Feature

_AUTHORS = {
    "user_id": "user_id",
    "item_id": "item_id",
    "context": "user",
    "action": "action",
    "action_choice_probability": "propensity",
    "expected_reward": "expected_reward",
    "reward": "reward",
}


def context_columns(rows: LoggedDataset | Contexts) -> dict[str, Any]:
    numbered = {f"query_{at}": values for at, values in enumerate(rows.query.T)}
    query = numbered if rows.query_text is None else {"query": rows.query_text}
    return {f"user_{at}": values for at, values in enumerate(rows.user.T)} | query


def to_table(logs: LoggedDataset) -> pd.DataFrame:
    """The logs as a team would have them: texts where there are any, and nothing that only a simulator knows."""
    columns = {"user_id": logs.user_id, **context_columns(logs)}
    prompt = logs.action if logs.prompt_text is None else np.array(logs.prompt_text, object)[logs.action]
    columns |= {"prompt": prompt, "sentence": logs.sentence, "reward": logs.reward, "propensity": logs.propensity}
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
    context, position = np.asarray(feedback["context"]), feedback.get("position")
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
        propensity=feedback.get("pscore"),
        prompt_embedding=np.zeros((feedback["n_actions"], 0)) if embedding is None else embedding,
    )


def to_logged_feedback(logs: LoggedDataset) -> tuple[dict[str, Any], dict[str, Any]]:
    """The paper's `logged_feedback` and `meta_data` (Appendix F.1.3), with arrays and lists of strings."""
    feedback = {theirs: getattr(logs, ours) for theirs, ours in _AUTHORS.items()}
    feedback["query"] = logs.query if logs.query_text is None else logs.query_text.tolist()
    feedback["sentence"] = logs.sentence_embedding if logs.sentence is None else logs.sentence.tolist()
    actions = logs.prompt_embedding if logs.prompt_text is None else logs.prompt_text
    return feedback, {
        "size": len(logs),
        "reward_type": logs.reward_type,
        "reward_std": logs.reward_std,
        "action_list": actions,
    }


def from_logged_feedback(
    feedback: Mapping[str, Any], meta_data: Mapping[str, Any], encoder: str = DEFAULT_ENCODER
) -> LoggedDataset:
    """Queries, sentences and the `action_list` may each be vectors, or strings to encode with `encoder`."""
    _needs(feedback, "context", "query", "action", "reward")
    _needs(meta_data, "action_list")
    encode = Encodings(encoder)

    def vectors_and_texts(values: Any) -> tuple[Any, Sequence[str] | None]:
        if values is None or not isinstance(values[0], str):
            return _numpy(values), None
        column = pd.Series(list(values))
        return Feature.fit(column, "text", encode).table(column, encode), list(values)

    fields = {ours: _numpy(feedback.get(theirs)) for theirs, ours in _AUTHORS.items()}
    fields["query"], fields["query_text"] = vectors_and_texts(feedback["query"])
    fields["sentence_embedding"], fields["sentence"] = vectors_and_texts(
        feedback.get("sentence", feedback.get("auxiliary_output"))
    )
    fields["prompt_embedding"], fields["prompt_text"] = vectors_and_texts(meta_data["action_list"])
    return LoggedDataset(**fields, reward_std=meta_data.get("reward_std"))


def _numpy(values: Any) -> Any:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def _needs(mapping: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if mapping.get(key) is None:
            raise ValueError(f"the dictionary has no {key!r}")
