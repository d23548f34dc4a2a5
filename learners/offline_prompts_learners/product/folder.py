"""A policy's folder: what it holds, and whether its files belong together."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from offline_prompts.storage import check_writable, is_scratch, latest
from offline_prompts.tables.featuriser import FEATURISER_FILE, Featuriser
from offline_prompts_learners.policies import POLICY_FILE, EpsilonGreedyPolicy, load_policy
from offline_prompts_learners.product.scorer import SCORER_FILE, Scorer

REPORT_FILE = "report.html"
HISTORY_FILE = "history.json"
VERSIONS_FOLDER = "versions"
FILES = (POLICY_FILE, FEATURISER_FILE, SCORER_FILE, REPORT_FILE, HISTORY_FILE)
_VERSION_CHARACTERS = 12
_SYSTEMS_OWN = ("lost+found", ".DS_Store", ".gitkeep")  # The first is on every new volume.
_READINGS = 3  # A folder may be replaced between the reading of one file and the next.


class Stored(NamedTuple):
    featuriser: Featuriser
    policy: EpsilonGreedyPolicy
    scorer: Scorer | None

    @property
    def version(self) -> str:
        """The same wherever it is loaded."""
        return (self.featuriser.run or _run_of(self.featuriser, self.policy))[:_VERSION_CHARACTERS]


def check_free(folder: str | Path, force: bool) -> None:
    """That a policy could be saved there. It changes nothing."""
    if os.path.exists(folder):
        names = os.listdir(folder) if os.path.isdir(folder) else [str(folder)]
        if any(name not in (*FILES, VERSIONS_FOLDER, *_SYSTEMS_OWN) and not is_scratch(name) for name in names):
            raise ValueError(f"{folder} exists and holds more than a policy: choose another folder")
        if not force and not is_empty(Path(folder)):
            raise ValueError(f"{folder} already holds a policy: pass `force=True` to replace it")
    check_writable(Path(folder) / POLICY_FILE)


def is_empty(folder: Path) -> bool:
    """Whether it holds no file of a present policy."""
    return not any(latest(folder / name).exists() for name in FILES if name != HISTORY_FILE)


def tied_together(featuriser: Featuriser, policy: EpsilonGreedyPolicy, scorer: Scorer | None) -> Stored:
    """Marks the parts as of one run."""
    featuriser.run = policy.run = _run_of(featuriser, policy)
    return Stored(featuriser, policy, scorer and replace(scorer, run=policy.run))


def _run_of(featuriser: Featuriser, policy: EpsilonGreedyPolicy) -> str:
    """A hash of what was learned, and from which rows."""
    digest = hashlib.blake2b(featuriser.seen.tobytes(), digest_size=16)
    digest.update(ascii([featuriser.prompts, featuriser.names, featuriser.goal, policy.epsilon]).encode())
    for tensor in policy.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def load(folder: Path, encoder: str | None = None) -> Stored:
    for _ in range(_READINGS):
        policy: Any = load_policy(folder)
        featuriser = Featuriser.load(folder, encoder)
        stored = Stored(featuriser, policy, Scorer.load(folder) if latest(folder / SCORER_FILE).exists() else None)
        if _belong_together(stored):
            return stored
    raise ValueError(f"the files in {folder} are from different runs of learn: copy one run's whole folder")


def _belong_together(stored: Stored) -> bool:
    """Files from before version 4 of the format name no run, and can be told apart only by their sizes."""
    featuriser, policy, scorer = stored
    same_size = policy.n_prompts == len(featuriser.prompts) and policy.obs_dim in (None, featuriser.width)
    return same_size and all(part is None or part.run == featuriser.run for part in (policy, scorer))
