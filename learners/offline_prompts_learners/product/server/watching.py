"""Taking up each new policy that appears in a folder."""

import logging
from pathlib import Path

from offline_prompts.storage import latest
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.folder import FILES, HISTORY_FILE, is_empty
from offline_prompts_learners.product.server.deciding import Decider, Plan

_LOG = logging.getLogger("offline_prompts.serve")


class Watcher:
    """`decider` is of the last policy that loaded, or else of the plan's list. `problem` is why a later one did not."""

    def __init__(self, folder: Path | None, plan: Plan, explore: float | None, encoder: str | None) -> None:
        self._folder = folder
        self._plan = plan
        self._explore = explore
        self._encoder = encoder
        self._seen = self._stamp()
        self.problem: str | None = None
        self.decider = Decider(None, plan) if plan.listed and not self._seen else self._load()

    def refresh(self) -> None:
        """May take seconds, and may run beside requests."""
        stamp = self._stamp()
        if stamp == self._seen:
            return
        try:
            self.decider = self._load()
        except Exception as error:  # Whatever is wrong with the new files, the old policy still serves.
            problem = f"Still serving version {self.decider.version}: {error}"
            if problem != self.problem:
                _LOG.warning("%s", problem)
            self.problem = problem
        else:
            self.problem = None
            _LOG.info("Serving version %s", self.decider.version)
        self._seen = stamp

    def _load(self) -> Decider:
        assert self._folder is not None
        # A folder that has only its history was rolled back to no policy. One that is gone is a fault.
        if self._plan.listed and is_empty(self._folder) and latest(self._folder / HISTORY_FILE).exists():
            return Decider(None, self._plan)
        chooser = Chooser.load(self._folder, self._explore, encoder=self._encoder)
        decider = Decider(chooser, self._plan)
        blank = {feature.name: None for feature in chooser.featuriser.user + chooser.featuriser.query}
        decider.decide([decider.read(blank, None, None)])  # So that no user is the first to find that it cannot.
        return decider

    def _stamp(self) -> list[tuple[int, ...]]:
        """Changes whenever a file, or its permissions, do."""
        found: list[tuple[int, ...]] = []
        for name in FILES if self._folder else ():
            try:
                status = latest(Path(self._folder or "") / name).stat()
            except OSError:
                continue
            found.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return found
