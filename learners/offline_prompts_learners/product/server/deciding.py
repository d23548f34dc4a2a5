"""What a server decides: the policy's choice, or a prompt that it does not know yet, or the holdout's control."""

import dataclasses
import hashlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import FIFOCache

from offline_prompts.bandit import sample_actions
from offline_prompts.checks import distinct_texts
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.cells import identity
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.keys import as_key, draw_for

# Not the version, so that the holdout is the same users whatever is shipped.
_HOLDOUT_SALT = "holdout"
_FOR_ADDED = 0.1  # Of the requests, between the listed prompts that the policy does not know.
_MEMORY = 2**24  # Bytes of probabilities to remember.
_BYTES_PER_ENTRY = 400
_NO_PROMPT = "allowed: no prompt may be served for this request: each is retired, withheld or not allowed"


@dataclass(frozen=True)
class Plan:
    """The `listed` prompts, and the `control` that the share `holdout` of the keys stays on."""

    listed: Sequence[str] = ()
    control: str | None = None
    holdout: float = 0.0


class Request(NamedTuple):
    """One that has been checked. `fields` are what is logged of it."""

    fields: dict[str, Any]
    values: list[Any]  # Of the policy's features.
    allowed: np.ndarray | None  # (prompts,) of bool

    @property
    def digest(self) -> bytes:
        """Of all that its probabilities depend on."""
        return hashlib.blake2b(ascii([self.values, self.fields.get("allowed")]).encode(), digest_size=16).digest()


class Decider:
    """For one policy, or with no `chooser` for an even test of the listed prompts. For one thread at a time."""

    def __init__(self, chooser: Chooser | None, plan: Plan) -> None:
        self.chooser = chooser
        self.plan = plan
        known = [] if chooser is None else chooser.prompts
        identities = set(map(identity, known))
        self.prompts = [*known, *(text for text in plan.listed if identity(text) not in identities)]
        distinct_texts("prompts", list(map(identity, self.prompts)))
        self.index = PromptIndex(self.prompts)
        self.version = _list_version(self.prompts) if chooser is None else chooser.version
        self.reads_text = chooser is not None and chooser.featuriser.reads_text
        self._known = len(known)
        self._limits = None if chooser is None else chooser.policy.limits
        self._retired = np.zeros(len(self.prompts), bool)
        if self._limits is not None:
            self._retired[: len(known)] = self._limits.retired.numpy()
        self._memory: FIFOCache[bytes, bytes] = FIFOCache(_MEMORY, lambda rows: len(rows) + _BYTES_PER_ENTRY)
        self._control = None if plan.control is None else self.index.place(plan.control, "control")

    @cached_property
    def description(self) -> dict[str, Any]:
        """What `learn` and `monitor` need to know of this version."""
        found: dict[str, Any] = {"version": self.version, "control": self.plan.control}
        if self.chooser is not None:
            featuriser = self.chooser.featuriser
            found["names"] = featuriser.names
            found["retired"] = self._named(self._retired)
            found["goal"] = featuriser.goal and dataclasses.asdict(featuriser.goal)
            found["joining"] = featuriser.joining
        return found

    def read(self, attributes: Mapping[str, Any], key: Any, allowed: Any) -> Request:
        """A fault in the request is a `ValueError` that names the field."""
        chooser = self.chooser
        if allowed is None and chooser is not None:
            allowed = chooser.allowed_in(attributes)
        mask = self.index.mask_for_request(allowed)
        fields: dict[str, Any] = {"key": as_key(key), "attributes": attributes}
        if mask is not None:
            fields["allowed"] = self._named(mask)
        return Request(fields, [] if chooser is None else chooser.featuriser.values(attributes), mask)

    def decide(self, requests: Sequence[Request]) -> list[dict[str, Any] | ValueError]:
        """Each request's fields with those of its decision, or why it can have none."""
        probs, servable, withheld = self._remembered(requests)
        keys = [request.fields["key"] for request in requests]
        action = sample_actions(probs, _draws(keys, self.version)).clip(max=len(self.prompts) - 1)
        rows = np.arange(len(requests))
        propensity = probs[rows, action]
        more: list[dict[str, Any]] = [{}] * len(requests)
        if self._control is not None and self.plan.holdout:
            # A request that may not have the control is on neither side of the comparison.
            share = self.plan.holdout * servable[:, self._control]
            held = _draws(keys, _HOLDOUT_SALT) < share
            action = np.where(held, self._control, action)
            propensity = (1 - share) * probs[rows, action] + share * (action == self._control)
            sides = zip(held.tolist(), share.tolist(), strict=True)
            more = [{"holdout": is_held, "holdout_share": own} if own else {} for is_held, own in sides]
        for row in np.flatnonzero(withheld.any(1)):
            more[row] = more[row] | {"withheld": self._named(withheld[row])}
        decisions = zip(requests, action.tolist(), propensity.clip(max=1).tolist(), more, strict=True)
        return [
            {**request.fields, "prompt": self.prompts[place], "propensity": chance, "version": self.version, **side}
            if chance
            else ValueError(_NO_PROMPT)
            for request, place, chance, side in decisions
        ]

    def _named(self, mask: np.ndarray) -> list[str]:
        return [self.prompts[place] for place in np.flatnonzero(mask)]

    def _remembered(self, requests: Sequence[Request]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`_probs`, without asking the policy again about the requests that it has seen of late."""
        digests = [request.digest for request in requests]
        found = {digest: self._memory[digest] for digest in digests if digest in self._memory}
        if new := {digest: one for digest, one in zip(digests, requests, strict=True) if digest not in found}:
            for digest, both in zip(new, np.stack(self._probs(list(new.values())), 1), strict=True):
                found[digest] = self._memory[digest] = both.tobytes()
        rows = np.frombuffer(b"".join(map(found.__getitem__, digests))).reshape(len(requests), 3, -1)
        return rows[:, 0], rows[:, 1] > 0, rows[:, 2] > 0

    def _probs(self, requests: Sequence[Request]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(requests, prompts) each: those outside the holdout, what may be served, and what a rule withholds."""
        servable = np.ones((len(requests), len(self.prompts)), bool)
        for row, request in enumerate(requests):
            if request.allowed is not None:
                servable[row] = request.allowed
        known = servable[:, : self._known]
        added = servable[:, self._known :]
        of_policy = np.zeros(known.shape)
        withheld = np.zeros(servable.shape, bool)
        if self.chooser is not None:
            policy = self.chooser.policy
            obs = self.chooser.featuriser.encoded([request.values for request in requests])
            if self._limits is not None:
                withheld[:, : self._known] = self._limits.withheld(torch.from_numpy(obs)).numpy()
                servable &= ~(withheld | self._retired)
            if known.all():
                of_policy[:] = policy.probs(obs)
            elif (open_rows := known.any(1)).any():
                of_policy[open_rows] = policy.probs(obs[open_rows], known[open_rows])
        if not added.size:
            return of_policy, servable, withheld
        for_added = np.where(known.any(1), _FOR_ADDED, 1.0)[:, None] * added.any(1, keepdims=True)
        evenly = added / added.sum(1, keepdims=True).clip(1)
        return np.hstack([(1 - for_added) * of_policy, for_added * evenly]), servable, withheld


def _draws(keys: Sequence[str | None], salt: str) -> np.ndarray:
    return np.array([random.random() if key is None else draw_for(key, salt) for key in keys])


def _list_version(prompts: Sequence[str]) -> str:
    return "list-" + hashlib.blake2b(ascii(prompts).encode(), digest_size=4).hexdigest()
