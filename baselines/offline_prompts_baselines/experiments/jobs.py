"""What each kind of job does. Learners get logs, and at most the generator; only the scoring sees true values."""

import importlib
import inspect
import time
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np

import offline_prompts as op
import offline_prompts_baselines as baselines
import offline_prompts_learners as learners
from offline_prompts_baselines.experiments.alarms import run_alarms
from offline_prompts_baselines.experiments.drafts import run_drafts
from offline_prompts_baselines.experiments.loop import run_loop
from offline_prompts_baselines.experiments.peers import PEERS, climb
from offline_prompts_baselines.experiments.problems import env_of, key_of, logging_policy_of, logs_of
from offline_prompts_baselines.experiments.splits import run_splits
from offline_prompts_baselines.experiments.sweep import Job
from offline_prompts_baselines.experiments.verdicts import run_verdict

CONTEXTS = 2000  # Fresh contexts behind each true value.
_ENDLESS = 50_000


def run_job(job: Job) -> dict[str, Any]:
    kinds = {
        "learn": _learn,
        "estimate": _estimate,
        "online": _online,
        "tuning": _tuning,
        "verdict": run_verdict,
        "drafts": run_drafts,
        "loop": run_loop,
        "alarms": run_alarms,
        "splits": _splits,
    }
    return kinds[job["kind"]](job)


def find(name: str) -> Any:
    """One of our learners or agents, or anyone's `module:Class`."""
    module, _, attribute = name.rpartition(":")
    try:
        home = importlib.import_module(module) if module else learners if name in learners.__all__ else baselines
        return getattr(home, attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {name}: {error}") from error


def _made(kind: Any, env: Any, seed: int, settings: dict[str, Any]) -> Any:
    """A class is given the env if it requires an argument, and the seed if it takes one."""
    parameters = inspect.signature(kind).parameters
    first = next(iter(parameters.values()), None)
    wants_env = (
        first and first.kind <= first.POSITIONAL_OR_KEYWORD and (first.default is first.empty or first.name == "env")
    )
    return kind(*[env] * bool(wants_env), **({"seed": seed} if "seed" in parameters else {}), **settings)


@cache
def _warm_up() -> None:
    """Pays for the libraries' lazy imports, so that the first learner's time does not."""
    importlib.import_module("sklearn.cluster")


def _learn(job: Job) -> dict[str, Any]:
    _warm_up()
    env = env_of(*key_of(job))
    method = job["method"]
    seed = job["seed"] + 1000 * job.get("run", 0)
    logs = logs_of(*key_of(job), job["collected"])[: job["rows"]] if "rows" in job else None
    result: dict[str, Any] = {}
    started = time.process_time()
    if method == "OnlinePG":
        policy = learners.OnlinePG(seed=seed, **job["settings"]).fit(env)
    elif method == "Logging" and logs is not None:
        policy = logging_policy_of(*key_of(job), job["collected"])
    else:
        learner = _made(find(method), logs, seed, job["settings"])
        more = {"unrated": _unrated(job)} if job.get("unrated") else {}
        started = time.process_time()
        generator = env.generator if job["generator"] else None
        policy = learner.fit(logs and logs.replace(expected_reward=None), generator, **more)
        if isinstance(learner, learners.AutoLearner):
            gain = learner.report_.gain
            result = {"verdict": learner.report_.verdict, "gain": [gain.lower, gain.value, gain.upper]}
    result["seconds"] = time.process_time() - started
    truth = op.evaluate(env, policy, job.get("contexts", CONTEXTS), job["seed"])
    if env.bandit.held_out is not None and method == "ABWinner":
        result["best_logged"] = _best_on_logged_contexts(env.bandit)
    return result | {name: getattr(truth, name) for name in ("value", "optimality", "uniform", "best_single")}


def _splits(job: Job) -> dict[str, Any]:
    return run_splits(job, lambda logs: _made(find(job["method"]), logs, job["seed"], job["settings"]))


def _unrated(job: Job) -> op.Unrated:
    """The rows that were collected beyond those to learn from, without their rewards."""
    rest = logs_of(*key_of(job), job["collected"])[job["rows"] :]
    if rest.sentence_embedding is None:
        raise ValueError(f"{job['problem']['table']} has no sentences, so its unrated rows would show nothing")
    return op.Unrated(rest.query, rest.action, rest.sentence_embedding)


def _best_on_logged_contexts(bandit: Any) -> float:
    """The held-out value of the prompt that endless logs would show to be best."""
    shown = bandit.values(bandit.contexts(_ENDLESS, np.random.default_rng(0)))
    return float(bandit.values(bandit.held_out).mean(0)[shown.mean(0).argmax()])


class _Wrong:
    """A reward model that has every effect backwards."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def predict(self, obs: np.ndarray) -> np.ndarray:
        return -0.5 * self.model.predict(obs)


def _estimate(job: Job) -> dict[str, Any]:
    """Learns a policy on half the rows, and estimates its value on the other half in every way."""
    env = env_of(*key_of(job))
    (train, test) = logs_of(*key_of(job), 2 * job["rows"]).split(0.5)
    model = learners.RewardModel("bilinear", "sentence").fit(train)
    policy = learners.EpsilonGreedyPolicy(model)
    evaluator = learners.Evaluator(test, seed=job["seed"])
    with patch.dict(learners.ESTIMATORS, {name: find(name) for name in job.get("estimators", ())}):
        estimates = {name: evaluator.value(policy, name) for name in learners.ESTIMATORS}
    selection = evaluator.models.selection()  # It would select the same again.
    misled = learners.Evaluator(test, reward_model=_Wrong(model), selection=selection, seed=job["seed"])
    estimates["auto, wrong model"] = misled.value(policy)
    truth = op.evaluate(env, policy, 20_000, job["seed"]).value
    return {"truth": truth, "estimates": {name: [one.lower, one.value, one.upper] for name, one in estimates.items()}}


def _online(job: Job, final_contexts: int = 300) -> dict[str, Any]:
    env = env_of(*key_of(job))
    settings = dict(job["settings"])
    if settings.pop("generator", False):
        settings["generator"] = env.generator
    if job["method"] in PEERS:
        agent = PEERS[job["method"]].make(env, job["seed"], **settings)
    else:
        agent = _made(find(job["method"]), env, job["seed"], settings)
    logs = logs_of(*key_of(job), job["rows"]) if job.get("rows") else None
    _warm_up()
    run = baselines.run_online(env, agent, job["steps"], job["seed"], logs, final_contexts)
    marks = np.linspace(0, job["steps"] - 1, 51).astype(int)
    curve = {"steps": (marks + 1).tolist(), "regret": run.regret[marks].tolist()}
    return {"gain": run.gain[-1], "final": run.final_optimality, "ms": 1000 * run.seconds_per_step, **curve}


def _tuning(job: Job) -> dict[str, Any]:
    def gain(settings: dict[str, float]) -> float:
        return _online(job | {"settings": settings}, final_contexts=1)["gain"]

    return {"tried": climb(gain, job["settings"])}
