"""From the flags to the one fleet to replay, or the fleets to search."""

from dataclasses import replace

from baton.core.errors import BatonError
from baton_bench.summary import Targets
from baton_planner.config import FleetChoice
from baton_planner.fleet import FIXED_CHUNKS, LOCAL_STORE_GIB, STORE_GIB_PER_GPU, Fleet
from baton_planner.search import Space
from baton_planner.setup import Setup
from baton_router.scaling.config import ScalingConfig


def asked_sizes(choice: FleetChoice) -> set[int]:
    return {size for size in (choice.tensor_parallel_size, choice.prefill_gpus, choice.decode_gpus) if size}


def choose_fleets(choice: FleetChoice, setup: Setup, targets: Targets) -> Fleet | Space:
    prefill_sizes, decode_sizes = (
        [size] if (size := own or choice.tensor_parallel_size) else [*setup.kinds]
        for own in (choice.prefill_gpus, choice.decode_gpus)
    )
    budget, store_gib = choice.gpu_budget or (setup.threads if setup.is_local else None), choice.store_gib
    if choice.decode is None and not choice.autoscale:
        if budget is None:
            raise BatonError("give --gpu-budget to search for a fleet, or --prefill and --decode to replay one.")
        if budget < decode_sizes[0]:
            raise BatonError(f"--gpu-budget is {budget}, but one worker takes {decode_sizes[0]} of {setup.hardware}.")
        if store_gib is None and setup.is_local:
            store_gib = LOCAL_STORE_GIB * (setup.tuning.kv_transfer == "store")
        return Space(
            budget=budget,
            prefill_sizes=prefill_sizes,
            decode_sizes=decode_sizes,
            store_gib=store_gib,
            chunks=[setup.token_budget] if setup.tuning.max_num_batched_tokens else FIXED_CHUNKS[setup.device],
            needs_store=setup.tuning.kv_transfer == "store",
            is_local=setup.is_local,
        )

    counts = (choice.prefill or 0, choice.decode) if choice.decode else (1, 1)
    fleet = Fleet(*counts, prefill_sizes[0], decode_sizes[0])
    if choice.gpu_budget and fleet.gpus > choice.gpu_budget:
        raise BatonError(f"--gpu-budget is {choice.gpu_budget}, but {fleet} takes {fleet.gpus}.")
    if choice.autoscale:
        if setup.is_local:
            raise BatonError("--autoscale is not simulated with --local, where it gives each worker cores of its own.")
        scaling = ScalingConfig(
            autoscale=True,
            target_ttft=targets.target_ttft,
            target_tpot=targets.target_tpot,
            gpu_budget=budget,
            min_prefill=min(1, fleet.prefill) if choice.min_prefill is None else choice.min_prefill,
            max_prefill=None if fleet.prefill or choice.min_prefill is not None else 0,
            autoscale_period=choice.autoscale_period,
            scale_down_delay=choice.scale_down_delay,
        )
        scaling.check_budget(fleet.sizes)
        fleet = replace(fleet, scaling=scaling, start_seconds=choice.start_seconds)
    needs_store = fleet.prefill and setup.tuning.kv_transfer == "store"
    if store_gib is None:
        most_gpus = budget if budget and fleet.scaling else fleet.gpus
        store_gib = (
            (LOCAL_STORE_GIB * bool(needs_store))
            if setup.is_local
            else STORE_GIB_PER_GPU * most_gpus * bool(fleet.prefill)
        )
    if needs_store and not store_gib:
        raise BatonError("with --kv-transfer store, prefill workers need one, so --store-gib must be above 0.")
    return replace(fleet, store_gib=store_gib)
