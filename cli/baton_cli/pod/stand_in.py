"""A worker's preStop hook, `python -m baton_cli.pod.stand_in URL SECONDS`: a model's last worker serves on.

With no GPU to spare, an upgrade must stop a pool's old pod before it can start the new one. The two Deployments do so
at the same moment, which would leave a small fleet with no worker while the model loads.
"""

import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from baton.core.errors import BatonError
from baton_cli.client import Client, Refused
from baton_cli.pod.service import service_client
from baton_router.discovery.hosts import host_of

_POLL_SECONDS = 1
# Two workers could each count on the other. Whichever goes first has stopped before the other has asked this often.
_AGREEING_POLLS = 3


def must_stay(own_id: str, workers: Sequence[Mapping[str, Any]]) -> bool:
    """When all of a model's ready workers are leaving, one stays: a decode worker if there is one."""
    ready = [worker for worker in workers if worker["ready"] and _pools_of(worker["id"]) == _pools_of(own_id)]
    # The router may not have heard yet that this one is leaving, and then the others are counting on it.
    if remaining := {worker["id"] for worker in ready if not worker["leaving"]}:
        return remaining == {own_id}
    return own_id == max(((worker["role"] == "decode", worker["id"]) for worker in ready), default=(0, None))[1]


def _pools_of(pod: str) -> str:
    """What the names of one model's pods begin with. Unlike the model's own name, it outlasts a change of model."""
    return re.sub(r"(.*)(prefill|decode)-.*", r"\1", pod)


def wait_for_relief(client: Client, own_id: str, seconds: float) -> None:
    deadline, agreeing = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        try:
            agreeing = 0 if must_stay(own_id, client.get("/fleet")["workers"]) else agreeing + 1
        except Refused:  # a new router may want a new key, and still has nobody else to serve with
            agreeing = 0
        except BatonError:  # with no router, there is nobody to serve
            agreeing += 1
        if agreeing == _AGREEING_POLLS:
            return
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    wait_for_relief(service_client(sys.argv[1]), host_of(os.environ["BATON_WORKER_ID"]).first, float(sys.argv[2]))
