"""The columns by which LLM tools' exports are known, and where each keeps what learning needs."""

from dataclasses import dataclass, field

import pandas as pd

from offline_prompts.tables.columns import squashed


@dataclass(frozen=True)
class Scores:
    """A table of feedback: the columns that mark it, its key, the score's name, and where its value may be."""

    marks: tuple[str, ...]
    key: str
    name: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class Export:
    """A table with all of the `marks`. Each role has the names that are tried for it, in turn.

    `keys` are its columns that the feedback's key may match. `calls` keeps the rows that are calls to the LLM,
    and `failures` marks those at which it gave no reply.
    """

    name: str
    marks: tuple[str, ...]
    prompt: tuple[str, ...]
    query: tuple[str, ...]
    sentence: tuple[str, ...]
    reward: tuple[str, ...] = ()
    others: dict[str, tuple[str, ...]] = field(default_factory=dict)
    calls: tuple[tuple[str, str], ...] = ()
    failures: tuple[tuple[str, str], ...] = ()
    metadata: str | None = None
    scores: Scores | None = None
    keys: tuple[str, ...] = ("id",)


_LANGFUSE_SCORES = Scores(("trace_id", "name", "value"), "trace_id", "name", ("value", "string_value"))
_EVALUATION = "gen_ai.evaluation"
_OTEL_SCORE = f"{_EVALUATION}.score.value"
EXPORTS = (
    Export(
        "Langfuse observations",
        ("trace_id", "type", "start_time"),
        prompt=("prompt_name+prompt_version", "version", "input.system"),
        query=("input.user", "input.*"),
        sentence=("output.assistant", "output.*"),
        calls=(("type", "GENERATION"),),
        metadata="metadata",
        scores=_LANGFUSE_SCORES,
        keys=("trace_id",),
    ),
    Export(
        "LangSmith runs",
        ("run_type", "inputs"),
        prompt=("inputs.system", "name"),
        query=("inputs.user", "inputs.*"),
        sentence=("outputs.assistant", "outputs.*"),
        reward=("feedback_stats.*.avg",),
        others={"user_id": ("extra.metadata.user_id",)},
        calls=(("run_type", "llm"), ("run_type", "chain")),
        metadata="extra.metadata",
        scores=Scores(("run_id", "key", "score"), "run_id", "key", ("score", "value")),
        keys=("id", "trace_id"),
    ),
    Export(
        "TensorZero inferences",
        ("function_name", "variant_name"),
        prompt=("variant_name",),
        query=("input.user",),
        sentence=("output.assistant",),
        others={"user_id": ("tags.user_id", "episode_id")},
        calls=(("function_name", "*"),),
        metadata="tags",
        scores=Scores(("target_id", "metric_name", "value"), "target_id", "metric_name", ("value",)),
        keys=("id", "episode_id"),
    ),
    Export(
        "OpenTelemetry spans",
        ("attributes", "traceId"),
        prompt=("gen_ai.prompt.name+gen_ai.prompt.version", "gen_ai.prompt.name", "gen_ai.input.messages.system"),
        query=("gen_ai.input.messages.user",),
        sentence=("gen_ai.output.messages.assistant",),
        reward=(_OTEL_SCORE,),
        others={"time": ("startTimeUnixNano",), "user_id": ("user.id", "enduser.id")},
        metadata="attributes",
        scores=Scores((_OTEL_SCORE,), "traceId", f"{_EVALUATION}.name", (_OTEL_SCORE,)),
        keys=("traceId", "spanId"),
    ),
    Export(
        "promptfoo results",
        ("promptIdx", "testIdx"),
        prompt=("prompt.label+provider.id", "prompt.label", "promptIdx"),
        query=("vars.*",),
        sentence=("response.output",),
        reward=("score", "success"),
        others={"user_id": ("testIdx",)},
        failures=(("failureReason", "2"),),
    ),
    Export(
        "Langfuse traces",
        ("id", "userId", "input", "metadata"),
        prompt=("version", "release", "input.system", "name"),
        query=("input.user", "input.*"),
        sentence=("output.assistant", "output.*"),
        metadata="metadata",
        scores=_LANGFUSE_SCORES,
    ),
    Export(
        "OpenAI chat conversations",
        ("messages",),
        prompt=("messages.system",),
        query=("messages.user",),
        sentence=("messages.assistant",),
        others={"user_id": ("user",)},
        metadata="metadata",
    ),
)


def recognise(table: pd.DataFrame) -> Export | None:
    outer = {squashed(name.partition(".")[0]) for name in table}
    return next((export for export in EXPORTS if set(map(squashed, export.marks)) <= outer), None)
