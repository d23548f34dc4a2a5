"""Starting a server."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from offline_prompts.checks import within
from offline_prompts_learners.product.server.deciding import Plan
from offline_prompts_learners.product.server.watching import Watcher

_LOG = logging.getLogger("offline_prompts.serve")
_USUAL_HOLDOUT = 0.1
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def serve(
    policy: str | Path | None = None,
    *,
    log: str | Path,
    prompts: Sequence[str] | None = None,
    control: str | None = None,
    holdout: float | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    explore: float | None = None,
    encoder: str | None = None,
) -> None:
    """Serves the folder `policy` over HTTP until the process is stopped, and logs to the folder `log`.

    While there is no policy it picks among `prompts` at random. The share `holdout` of the keys stays on `control`.
    """
    try:
        from offline_prompts_learners.product.server import app, guard, logbook, service
    except ModuleNotFoundError as error:
        raise ValueError(f'serving needs the serve extra, for {error.name}: pip install ".[serve]"') from None
    if not token and not guard.is_loopback(host):
        raise ValueError(f"other machines may reach {host!r}, so it needs a `token=`")
    if policy is None and not prompts:
        raise ValueError("give a policy's folder, or a list in `prompts=`")
    if policy is not None and Path(log).resolve().is_relative_to(Path(policy).resolve()):
        raise ValueError("`log=` must be outside the policy's folder")
    if control is None and holdout:
        raise ValueError("`holdout=` needs the prompt that it stays on, in `control=`")
    holdout = _USUAL_HOLDOUT if holdout is None else holdout
    within("holdout", holdout, 0, 0.9)

    torch.set_num_threads(1)  # Requests are too small to share out, and idle threads spin. Replicas use more cores.
    plan = Plan(list(prompts or ()), control, holdout)
    watcher = Watcher(None if policy is None else Path(policy), plan, explore, encoder)
    with app.listen(host, port) as listener:
        application = app.create_app(service.Service(watcher, logbook.Logbook(Path(log))), token or None)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        _LOG.info(
            "Serving version %s at %s. The API is described at %s/docs", watcher.decider.version, address, address
        )
        if policy is not None and watcher.decider.chooser is None:
            _LOG.info("%s holds no policy. Until it does, the listed prompts are served at random", policy)
        # Collections would go through all of PyTorch's objects, and again and again through the waiting requests'.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        app.run(application, listener)
