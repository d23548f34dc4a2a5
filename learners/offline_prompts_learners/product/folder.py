"""A policy's folder: what it holds, and how it changes from one run's files to the next's."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from offline_prompts.storage import check_writable, is_scratch, latest, replacing_files
from offline_prompts.tables.featuriser import FEATURISER_FILE, Featuriser
from offline_prompts_learners.policies import POLICY_FILE, EpsilonGreedyPolicy, load_policy
from offline_prompts_learners.product.scorer import SCORER_FILE, Scorer

REPORT_FILE = "report.html"
_FILES = (POLICY_FILE, FEATURISER_FILE, SCORER_FILE, REPORT_FILE)
_SYSTEMS_OWN = ("lost+found", ".DS_Store", ".gitkeep")  # The first is on every new volume.
_READINGS = 3  # A folder may be replaced between the reading of one file and the next.


class Stored(NamedTuple):
    featuriser: Featuriser
    policy: EpsilonGreedyPolicy
    scorer: Scorer | None


def check_free(folder: str | Path, force: bool) -> None:
    """That a policy could be saved there. It changes nothing."""
    if os.path.exists(folder):
        names = os.listdir(folder) if os.path.isdir(folder) else [str(folder)]
        if any(name not in (*_FILES, *_SYSTEMS_OWN) and not is_scratch(name) for name in names):
            raise ValueError(f"{folder} exists and holds more than a policy: choose another folder")
        if not force and any(latest(Path(folder) / name).exists() for name in _FILES):
            raise ValueError(f"{folder} already holds a policy: pass `force=True` to replace it")
    check_writable(Path(folder) / POLICY_FILE)


def tied_together(featuriser: Featuriser, policy: EpsilonGreedyPolicy, scorer: Scorer | None) -> Stored:
    """Marks the parts with a hash of what was learned, and from which rows."""
    digest = hashlib.blake2b(featuriser.seen.tobytes(), digest_size=16)
    digest.update(ascii([featuriser.prompts, featuriser.names, policy.epsilon]).encode())
    for tensor in policy.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    featuriser.run = policy.run = digest.hexdigest()
    return Stored(featuriser, policy, scorer and replace(scorer, run=policy.run))


def save(folder: str | Path, stored: Stored, page: str, force: bool) -> None:
    """All of the files, or none."""
    with replacing_files(Path(folder), _FILES) as new:
        for part in (stored.featuriser, stored.policy, stored.scorer):
            if part is not None:
                part.save(new)
        (new / REPORT_FILE).write_text(page, "utf-8")
        check_free(folder, force)


def load(folder: Path, encoder: str | None) -> Stored:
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
