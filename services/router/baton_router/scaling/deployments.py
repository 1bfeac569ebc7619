"""Applies the autoscaler's decisions to a model's Deployments, or to the StatefulSets of workers that span pods."""

import math
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from baton_router.discovery.hosts import pool_name
from baton_router.kube import Kube, KubeError, Object
from baton_router.scaling.config import ROLES
from baton_router.scaling.lease import Lease
from baton_router.scaling.snapshot import Counts, Decision, Reason
from baton_router.scaling.targets import Standing, describe

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_LEASE_PERIODS = 3
_SCALE_TRIES = 3


class Deployments:
    """The Lease's notes hold the counts that a leader last left. Any others were set by hand."""

    def __init__(
        self, kube: Kube, name: str, identity: str, period: int, manual_hold: int, nnodes: Counts | None = None
    ) -> None:
        """`nnodes` has the pods of a worker, for each pool that exists. By default, both do, with one."""
        self._kube, self._identity, self._manual_hold = kube, identity, manual_hold
        self._nnodes = nnodes or dict.fromkeys(ROLES, 1)
        self._names = {role: pool_name(name, role, pods) for role, pods in self._nnodes.items()}
        self._lease = Lease(kube, f"{name}-autoscaler", identity, _LEASE_PERIODS * period)
        self._scales: dict[str, Object] = {}
        self._notes: Object = {}
        self._held_until: float | None = None
        """None while another router leads."""

    @property
    def wanted(self) -> dict[str, Any] | None:
        wanted = self._lease.notes.get("wanted")
        return wanted | {"leader": self._lease.holder} if wanted else None

    def look(self, present: Counts | None) -> Standing:
        counts, now = {role: self._read(role) if role in self._names else 0 for role in ROLES}, time.monotonic()
        if not self._lease.claim(self._reference("decode")):
            self._held_until = None
            return Standing(counts=counts, is_leader=False)
        for role, pods in self._nnodes.items():
            # A new StatefulSet has one pod, and `kubectl scale` too can leave a part of a worker.
            if self._scales[role]["spec"].get("replicas", 0) % pods:
                self._scale(role, counts[role], counts[role])
        if self._held_until is None:
            self._notes = self._lease.notes
            self._held_until = now + min(self._manual_hold, self._notes.get("hold_seconds", 0))
        if self._notes.get("counts", counts) != counts:
            self._held_until, self._notes["wanted"] = now + self._manual_hold, None
        self._notes |= {"counts": counts, "hold_seconds": max(0, self._held_until - now)}
        return Standing(counts=dict(counts), hold_seconds=self._notes["hold_seconds"])

    def apply(self, decision: Decision, replicas: Counts, emptiest_first: Mapping[str, Sequence[str]]) -> None:
        counts, last = self._notes["counts"], self._notes.get("wanted") or {}
        before, self._notes["wanted"] = dict(counts), describe(decision, replicas)
        try:
            # A pool that gives goes first, so that the budget holds at every moment.
            for role in sorted(ROLES, key=lambda role: replicas[role] - before[role]):
                if replicas[role] < before[role] and self._nnodes[role] == 1:  # a StatefulSet drops its last
                    self._rank_pods(emptiest_first[role])
                if replicas[role] != before[role]:
                    if not self._scale(role, before[role], replicas[role]):
                        return
                    counts[role] = replicas[role]
                    self._post_event(role, decision, f"From {before[role]} to {counts[role]} workers")
            if decision.reason is Reason.MOVED and replicas == before:
                for role in self._names:
                    self._post_event(role, decision, f"Roles change, to {decision.counts[role]} {role} workers")
            if decision.reason in (Reason.MANUAL, Reason.CAPPED) and decision.reason != last.get("reason"):
                for role in self._names:
                    self._post_event(role, decision, f"Staying at {counts[role]} workers")
        finally:
            self._lease.record(self._notes)

    def close(self) -> None:
        self._lease.release()

    def _kind(self, role: str) -> str:
        return "StatefulSet" if self._nnodes[role] > 1 else "Deployment"

    def _scale_path(self, role: str) -> str:
        return self._kube.path("apps/v1", f"{self._kind(role).lower()}s", self._names[role], "scale")

    def _read(self, role: str) -> int:
        scale = self._scales[role] = self._kube.call("GET", self._scale_path(role))
        return math.ceil(int(scale["spec"].get("replicas", 0)) / self._nnodes[role])

    def _scale(self, role: str, old: int, new: int) -> bool:
        """False if someone else has just scaled it, whose count then stands."""
        spec = {"replicas": new * self._nnodes[role]}
        for _ in range(_SCALE_TRIES):
            if self._read(role) != old:
                break
            try:
                self._kube.call("PUT", self._scale_path(role), self._scales[role] | {"spec": spec})
                return True
            except KubeError as error:
                if error.status != HTTPStatus.CONFLICT:  # a change of its status is a conflict too
                    raise
        return False

    def _rank_pods(self, emptiest_first: Sequence[str]) -> None:
        for cost, pod in enumerate(emptiest_first):
            try:
                patch = {"metadata": {"annotations": {_DELETION_COST: str(cost)}}}
                self._kube.call("PATCH", self._kube.path("v1", "pods", pod), patch)
            except KubeError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise

    def _reference(self, role: str) -> Object:
        metadata = self._scales[role]["metadata"]
        return {"apiVersion": "apps/v1", "kind": self._kind(role), "name": metadata["name"], "uid": metadata["uid"]}

    def _post_event(self, role: str, decision: Decision, what: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"generateName": f"{self._names[role]}-"},
            "involvedObject": self._reference(role) | {"namespace": self._kube.namespace},
            "type": "Warning" if decision.reason is Reason.CAPPED else "Normal",
            "reason": f"Autoscaler{decision.reason.title()}",
            "message": f"{what}: {decision.detail}",
            "source": {"component": "baton-autoscaler", "host": self._identity},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._kube.call("POST", self._kube.path("v1", "events"), event)
