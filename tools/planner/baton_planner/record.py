"""A simulated fleet as JSON. Every key here is public, and docs/plan.md lists it."""

from dataclasses import asdict
from typing import Any

from baton.core.cache_spec import AttentionSpec, LatentSpec, RecurrentSpec, SlidingWindowSpec
from baton_planner.deploy import store_replicas
from baton_planner.fleet import Fleet
from baton_planner.setup import Setup
from baton_planner.sim.replay import Result

_FLEET_KEYS = "prefill", "decode", "prefill_gpus", "decode_gpus", "gpus", "store_gib", "chunk", "step_target"
_RESULT_KEYS = "gpu_hours", "busy_share", "hit_rate", "handoffs", "recomputed_tokens", "preemptions", "missed"
_KINDS = {
    AttentionSpec: "full_attention",
    SlidingWindowSpec: "sliding_window",
    RecurrentSpec: "recurrent",
    LatentSpec: "latent",
}


def result_record(setup: Setup, result: Result) -> dict[str, Any]:
    fleet = result.fleet
    roles = [role for role, count in fleet.counts.items() if count]
    has_replicas = fleet.store_gib and not setup.is_local
    return {
        "fleet": _fleet_record(fleet),
        "store_replicas": store_replicas(setup, result)[0] if has_replicas else 0,
        "kv_pools": {role: _pools_record(setup, fleet.sizes[role]) for role in roles},
        "max_request_tokens": {role: setup.longest_request(fleet.sizes[role]) for role in roles},
        "not_handed_off": {str(reason): count for reason, count in result.not_handed_off.items()},
        "summary": asdict(result.summary),
        **{key: getattr(result, key) for key in _RESULT_KEYS},
        "history": [{"time": time, **counts} for time, counts in result.history],
    }


def trial_record(result: Result) -> dict[str, Any]:
    share_met = result.summary.share_met if result.is_whole else None
    return {"fleet": _fleet_record(result.fleet), "share_met": share_met, "missed": result.missed}


def _pools_record(setup: Setup, gpus: int) -> list[dict[str, Any]]:
    return [
        {"kind": _KINDS[type(pool.spec)], "blocks": pool.num_blocks, "block_bytes": size}
        for pool, size in zip(setup.kinds[gpus].pools, setup.block_bytes(), strict=True)
    ]


def _fleet_record(fleet: Fleet) -> dict[str, Any]:
    return {key: getattr(fleet, key) for key in _FLEET_KEYS}
