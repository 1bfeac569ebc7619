"""A planned fleet as the chart's values, or as a `baton serve` command."""

import json
import math
import shlex
from dataclasses import asdict
from typing import Any

import yaml

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import ModelChoice, flag
from baton_bench.summary import Targets
from baton_planner.config import Tuning
from baton_planner.fleet import LOCAL_STORE_GIB, Fleet
from baton_planner.resources import count_pods, pod_resources, shared_memory
from baton_planner.setup import Setup
from baton_planner.sim.replay import Result
from baton_router.config import RouterConfig
from baton_router.scaling.config import ROLES

_MOST_GIB_A_REPLICA = 128


def store_replicas(setup: Setup, result: Result) -> tuple[int, int]:
    """How many, and the GiB of each. They carry the busiest ten seconds, if each has a link like a worker's.

    A store from which nothing is loaded may as well drop what it is sent.
    """
    links = result.store_peak_gbps * 1e9 / 8 / setup.network_bytes_per_second if result.loaded_tokens else 0
    replicas = max(1, math.ceil(links), math.ceil(result.fleet.store_gib / _MOST_GIB_A_REPLICA))
    return replicas, max(1, math.ceil(result.fleet.store_gib / replicas))


def helm_values(
    model: ModelChoice, config: ModelConfig, setup: Setup, result: Result, targets: Targets
) -> dict[str, Any]:
    fleet, (replicas, gib), changed = result.fleet, store_replicas(setup, result), _changed(setup)
    served = list(model.names) if len(model.names) > 1 else "".join(model.served_model_name)
    names: dict[str, Any] = {"model": model.model, "revision": model.revision, "servedModelName": served}
    names |= {"tokenizer": model.tokenizer, "tokenizerRevision": model.tokenizer_revision}
    names |= {"hfOverrides": model.hf_overrides}
    values: dict[str, Any] = {key: name for key, name in names.items() if name}
    values |= {"device": setup.device, "targets": {"ttft": targets.target_ttft, "tpot": targets.target_tpot}}
    has_prefill = fleet.scaling.max_prefill != 0 if fleet.scaling else bool(fleet.prefill)
    roles = ROLES if has_prefill else ("decode",)
    values["prefill"] = {"replicas": 0, "enabled": False}
    for role in roles:
        size = fleet.sizes[role]
        pool = values[role] = {"replicas": fleet.counts[role], "tensorParallelSize": size}
        pool |= {"nnodes": pods} if (pods := count_pods(setup, size)) > 1 else {}
        if flags := _tuned(fleet, targets, role):
            pool["flags"] = {flag(name)[2:]: value for name, value in flags.items()}
        pool["resources"] = pod_resources(model, config, setup, size)
    if has_prefill and (scaling := fleet.scaling):
        values["prefill"] |= {"minReplicas": scaling.min_prefill} if scaling.min_prefill != 1 else {}
    for part in ("workers", "router"):
        own = {flag(name)[2:]: value for name, value in changed.items() if _is_routers(name) == (part == "router")}
        own |= {"quantization": model.quantization} if model.quantization and part == "workers" else {}
        values |= {part: {"flags": own}} if own else {}
    largest = max(fleet.sizes[role] for role in roles)
    values["workers"] = values.get("workers", {}) | {"shmSize": shared_memory(setup, largest)}
    # The chart always has a store.
    values["kvstore"] = {"replicas": replicas, "memoryGiB": gib}
    if scaling := fleet.scaling:
        values["autoscaler"] = {
            "enabled": True,
            "gpuBudget": scaling.gpu_budget,
            "periodSeconds": scaling.autoscale_period,
            "scaleDownDelaySeconds": scaling.scale_down_delay,
        }
    return values


def as_yaml(values: dict[str, Any], *, is_local: bool) -> str:
    note = "# Set `model` to a hub name, or to the model's folder as the pods will see it.\n" * is_local
    return note + str(yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=120))


def serve_command(model: ModelChoice, setup: Setup, fleet: Fleet, targets: Targets) -> str:
    settings = {
        name: getattr(model, name)
        for name in ("revision", "tokenizer", "tokenizer_revision", "download_dir", "quantization")
    }
    settings |= {"hf_overrides": json.dumps(model.hf_overrides) if model.hf_overrides else None}
    settings |= fleet.counts | _changed(setup)
    aims = {"target_ttft": targets.target_ttft, "target_tpot": targets.target_tpot}
    settings |= {name: value for name, value in aims.items() if value != getattr(Targets, name)}
    settings |= _tuned(fleet, targets, "decode")
    settings |= {"tensor_parallel_size": fleet.decode_gpus} if fleet.decode_gpus > 1 else {}
    if fleet.store_gib != LOCAL_STORE_GIB * bool(fleet.prefill and setup.tuning.kv_transfer == "store"):
        settings["kv"] = f"file:///var/tmp/kv?max_size={math.ceil(1024 * fleet.store_gib)}MiB"
    words = [word for name, value in settings.items() if value is not None for word in (flag(name), str(value))]
    return shlex.join(["baton", "serve", model.model, *words])


def _tuned(fleet: Fleet, targets: Targets, role: str) -> dict[str, float]:
    flags: dict[str, float] = {"max_num_batched_tokens": fleet.chunk} if fleet.chunk and role == "decode" else {}
    return flags | ({"target_tpot": own} if (own := fleet.target_tpot(targets)) != targets.target_tpot else {})


def _changed(setup: Setup) -> dict[str, Any]:
    flags = {name: value for name, value in asdict(setup.tuning).items() if value != getattr(Tuning, name)}
    return flags | ({"dtype": setup.kv_dtype} if setup.kv_dtype == "float32" else {})


def _is_routers(name: str) -> bool:
    return hasattr(RouterConfig, name)
