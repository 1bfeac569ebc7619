"""Starts an engine. It reads from top to bottom: settle the settings, start the ranks, load each, and assemble."""

import json
import logging
import secrets
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.grammar import GrammarCompiler
from baton.checkpoint.speculative import Speculation, open_speculation
from baton.config.engine import EngineConfig
from baton.config.profiler import parse_profiler_config
from baton.config.speculative import parse_speculative_config
from baton.core.cache_spec import BLOCK_SIZE, FP8_KV, AttentionSpec
from baton.core.errors import BatonError
from baton.core.host.machine import free_memory, usable_cores
from baton.core.host.phases import phase
from baton.core.request import Limits
from baton.engine.adapters.library import AdapterLibrary
from baton.engine.defaults import count_gpus, settle_defaults
from baton.engine.engine import Engine
from baton.engine.executor.interface import Executor
from baton.engine.executor.multiproc import MultiprocExecutor
from baton.engine.executor.parallel_groups import ParallelGroups
from baton.engine.executor.processes import RankProcesses
from baton.engine.executor.rank_runner import RankRunner
from baton.engine.inputs import StepLimits, Unread
from baton.engine.kv_cache.capacity import (
    Capacity,
    fit_to_model,
    longest_request,
    plan_capacity,
    plan_gpu_capacity,
    pool_configs,
    rank_weight_bytes,
    transfer_bytes,
)
from baton.engine.kv_cache.namespace import kv_namespace
from baton.engine.kv_cache.tensors import GroupTensors, KVCache
from baton.engine.profiler import Profiler
from baton.engine.runner import Runner
from baton.engine.scheduler import SchedulerConfig
from baton.engine.speculation.proposer import Proposer
from baton.engine.speculation.rounds import Target
from baton.engine.speculation.setup import load_drafter, make_speculator
from baton.engine.transfer.messages import PeerConfig, Plan
from baton.engine.transfer.setup import start_transfers
from baton.engine.transfer.sharding import Part
from baton.kernels.backends import create_cpu_ops, create_gpu_ops
from baton.kernels.device import Device, Gpu, open_device
from baton.kernels.interface import Ops
from baton.kernels.self_check import Share
from baton.layers.expert_parallel import ExpertParallel
from baton.layers.lora import LoraSlots
from baton.layers.parallel import ALONE
from baton.models.causal_lm import CausalLM
from baton.models.loader import load_model
from baton.models.vision import load_tower
from baton.stores.interface import NO_STORE, Store

log = logging.getLogger(__name__)

_HEAD_PARTS = {"kv": "eagle.0"}  # as stored blocks name it


@dataclass(frozen=True)
class LoadedRank:
    model: CausalLM
    runner: Runner
    pools: list[list[GroupTensors]]
    """For each cache group, the tensors of a block's parts. A draft head's KV travels with the first group's."""
    capacity: Capacity
    proposer: Proposer | None
    failed_kernels: list[str]
    lora_shapes: dict[str, tuple[int, int]]
    """On rank 0, those of every stage."""


def start_engine(
    checkpoint: Checkpoint,
    config: EngineConfig,
    store: Store = NO_STORE,
    ops: Ops | None = None,
    device: Device | None = None,
    on_lost_rank: Callable[[str], object] = log.error,
    shared_weights: Path | None = None,
    peers: PeerConfig | None = None,
    store_url: str | None = None,
) -> Engine:
    """`on_lost_rank` is called from another thread, since the step's own may be stuck.

    Engines on a CPU that name one folder for `shared_weights` hold one copy between them. With `peers` it serves its
    blocks to other engines, and with the `store_url` its other ranks on this host use the store too.
    """
    if config.node_rank:
        raise BatonError("only the host with --node-rank 0 takes requests; give the others --headless.")
    model, device = checkpoint.config, device or open_device(config.device)
    if not model.generates:  # no later request or worker can use its KV
        store, peers = NO_STORE, None
    moves_kv = store is not NO_STORE or peers is not None
    config = fit_to_model(settle_defaults(config, model, device.info if isinstance(device, Gpu) else None), model)
    if config.device == "cuda" and config.dtype == "float16" and not model.family.fits_float16:
        raise BatonError(f"{model.architecture} overflows in float16; pass --dtype bfloat16 or float32.")
    model.check_split(config.split)
    if config.enable_expert_parallel and not model.experts:
        raise BatonError(f"this {model.architecture} has no experts; leave out --enable-expert-parallel.")
    speculation = open_speculation(config, checkpoint)
    profiler = Profiler(parse_profiler_config(config.profiler_config)) if config.profiler_config else None

    ranks = None
    if config.split.ranks > 1:
        ranks = RankProcesses(checkpoint, config, count_gpus(config), device, on_lost_rank, moves_kv=moves_kv)
    with ranks.starting() if ranks else nullcontext():
        parallel = ranks.parallel if ranks else None
        try:
            own = load_rank(checkpoint, config, device, parallel, speculation, ops, shared_weights, moves_kv=moves_kv)
        except torch.OutOfMemoryError as error:
            raise BatonError(
                f"the GPU ran out of memory at start; lower --max-num-batched-tokens "
                f"({config.max_num_batched_tokens}), --max-num-seqs ({config.max_num_seqs}) or "
                f"--gpu-memory-utilization ({config.gpu_memory_utilization:g})."
            ) from error
        # A pipeline's first stage, or a runner with a draft head, never sees the last hidden states.
        can_pool = bool(model.pooling) and config.pipeline_parallel_size == 1 and not speculation
        if model.pooling and not can_pool and (checkpoint.given.convert == "embed" or not own.model.generates):
            raise BatonError("embeddings need --pipeline-parallel-size 1, and no --speculative-config.")
        adapters = None
        if config.enable_lora:
            adapters = AdapterLibrary(checkpoint.given, config, own.lora_shapes, own.model.renames)
        head = speculation.checkpoint if speculation and own.proposer and own.proposer.cache else None
        namespace, transfers = "", None
        if moves_kv:
            with phase("Identified the weights"):
                namespace = kv_namespace(checkpoint, config, head)
            heads = [(pool.layers, part) for pool in own.pools[0][1:] for part in pool.parts]
            extra = [
                Part(_HEAD_PARTS.get(part.name, f"head.{part.name}"), part.dtype, part.shape(len(layers)))
                for layers, part in heads
            ]
            plan = Plan(namespace, extra, secrets.token_bytes(), peers, store_url)
            transfers = start_transfers(model, config, own.pools, device, parallel, plan, store)
    if ranks and isinstance(own.runner, RankRunner):
        executor: Executor = MultiprocExecutor(own.runner, device, ranks)
    else:
        executor = Executor(own.runner, device)
    if own.capacity.max_len < longest_request(config, model):
        log.warning("The KV pool limits a request to %d tokens", own.capacity.max_len)

    pools, speculator = list(pool_configs(model, own.capacity, config.kv_dtype)), None
    if speculation and own.proposer:
        speculator = make_speculator(
            own.proposer, executor, adaptive=speculation.config.adaptive, overlaps=bool(config.async_scheduling)
        )
        if own.proposer.has_kv and isinstance(spec := pools[0].spec, AttentionSpec):  # it may see past the window
            pools[0] = replace(pools[0], spec=AttentionSpec(spec.kv_heads, spec.head_dim))
    scheduling = SchedulerConfig(
        pools=tuple(pools),
        max_len=own.capacity.max_len,
        token_budget=own.runner.limits.tokens,
        max_num_seqs=config.max_num_seqs,
        long_prefill_token_threshold=config.long_prefill_token_threshold,
        eos_token_ids=checkpoint.eos_token_ids,
        prefix_caching=config.enable_prefix_caching,
        by_priority=config.scheduling_policy == "priority",
        # Drafts follow from the last step's tokens, so with them a pipeline has one step at a time.
        stages=1 if speculation else config.pipeline_parallel_size,
        max_adapters=config.max_loras,
        both_ways="prompts" if model.family.is_encoder else "images" if model.longest_image_span else "nothing",
    )
    return Engine(
        executor,
        scheduling,
        limits=Limits(scheduling.max_len, checkpoint.vocab_size, own.model.generates, can_pool),
        adapters=adapters,
        grammars=GrammarCompiler(checkpoint),
        store=store,
        transfers=transfers,
        namespace=namespace,
        speculator=speculator,
        profiler=profiler,
        overlaps=bool(config.async_scheduling),
        failed_kernels=own.failed_kernels,
    )


def load_rank(
    checkpoint: Checkpoint,
    config: EngineConfig,
    device: Device,
    parallel: ParallelGroups | None = None,
    speculation: Speculation | None = None,
    ops: Ops | None = None,
    shared_weights: Path | None = None,
    *,
    moves_kv: bool,
) -> LoadedRank:
    """Every rank calls it, with settled defaults. Only rank 0 has a `speculation`."""
    shape, gpu, dtype = checkpoint.config, device if isinstance(device, Gpu) else None, config.kv_dtype
    draft = speculation.checkpoint.config if speculation and speculation.checkpoint else None
    longest, failed = longest_request(config, shape), list[str]()

    # Weights that cannot fit are refused before they are read.
    if gpu:
        plan_pools = partial(plan_gpu_capacity, config, shape, gpu.memory(), draft=draft)
        capacity = plan_pools()
    else:
        capacity = plan_capacity(config, shape, free_memory(), draft=draft)

    held = gpu.held_bytes() if gpu else 0
    if gpu and not ops:
        log.info("Checking the kernels on %s (slow the first time)", gpu.info.name)
        with phase("Checked the kernels"):
            split, lora_rank = (parallel or ALONE).split, config.max_lora_rank * config.enable_lora
            shares = [Share(shape, split, checkpoint.vocab_size, dtype == FP8_KV, lora_rank=lora_rank)]
            shares += [Share(draft, ALONE.split, checkpoint.vocab_size, dtype == FP8_KV)] if draft else []
            ops, failed = create_gpu_ops(gpu, getattr(torch, config.dtype), shares, config.attention_backend)
    threads = max(1, (config.threads or usable_cores()) // config.ranks_per_host)
    ops = ops or create_cpu_ops(threads, config.dtype, shared_weights)

    drafter, dummy = None, config.dummy_weights
    with phase("Loaded the weights"):
        experts = None
        if config.enable_expert_parallel and shape.experts and parallel and parallel.split.tensor > 1:
            experts = ExpertParallel(shape.experts.count, config.eplb, ops, parallel)
        lora, tower, compute_type = None, None, getattr(torch, config.dtype)
        if config.enable_lora:
            tokens = config.max_num_batched_tokens or 0
            lora = LoraSlots(config.max_loras, config.max_lora_rank, tokens, compute_type, device.torch_device)
        model = load_model(
            _within(checkpoint, longest),
            ops,
            parallel or ALONE,
            dummy=dummy,
            expert_parallel=experts,
            fp8_kv=dtype == FP8_KV,
            lora=lora,
        )
        if shape.vision and not model.split.rank:
            tower = load_tower(_within(checkpoint, longest), device.torch_device, compute_type, dummy=dummy)
        if speculation:
            own = speculation.checkpoint and _within(speculation.checkpoint, longest)
            drafter = load_drafter(replace(speculation, checkpoint=own), model, ops, dummy=dummy)

    unread = _make_unread(config, device)

    def make_runner(pool_sizes: tuple[int, ...], max_len: int) -> Runner:
        cache = KVCache(ops, device, shape.rank_groups(model.split), pool_sizes, dtype)
        limits = StepLimits(config.max_num_batched_tokens or 0, config.max_num_seqs, max_len, config.split.pipeline)
        make = partial(RankRunner, parallel) if parallel else Runner
        aux_layers = drafter.aux_layers if drafter else None
        return make(model, ops, device, cache, limits, checkpoint.vocab_size, aux_layers, lora, tower, unread)

    if gpu:  # the pools take what the largest step leaves
        # The plan does not know of rotary tables, kernels' buffers, a drafter, or an FP8 checkpoint's 16-bit layers.
        unplanned = max(0, gpu.held_bytes() - held - rank_weight_bytes(config, shape, config.dtype))
        with phase("Measured the largest step"):
            working = gpu.peak_bytes(lambda: make_runner((0,) * len(shape.cache_groups), longest).run_largest_step())
        capacity = plan_pools(unplanned + working + moves_kv * transfer_bytes(shape, dtype))
    if parallel:
        blocks, *others = map(parallel.all_reduce_min, capacity.pool_sizes)
        capacity = Capacity(blocks, min(capacity.max_len, blocks * BLOCK_SIZE), tuple(others))
        if not parallel.all_reduce_min(not failed):
            failed = failed or ["a kernel of another rank"]
        # Experts move as bytes, so every rank must have packed them alike.
        if config.enable_eplb and (failed or (config.nnodes > 1 and not gpu)):
            raise BatonError("--enable-eplb needs GPU kernels that passed their check, or CPU ranks on one host.")

    runner, proposer = make_runner(capacity.pool_sizes, capacity.max_len), None
    # Reference kernels read values on the host, and stages wait for each other. A graph can do neither.
    graphs = bool(gpu) and shape.family.graphs and not (config.enforce_eager or failed or config.split.pipeline > 1)
    log.info("Warming up (slow the first time)")
    with phase("Warmed up"):
        runner.warm_up()
        for group in () if gpu else runner.cache.groups:  # in proportion, so that a small model still starts quickly
            group.touch(2 * shape.weight_bytes(shape.dtype) // len(shape.cache_groups))
        if drafter and unread:
            target = Target(ops, device, runner.limits, unread, checkpoint.vocab_size)
            proposer = drafter.make_proposer(target, capacity.num_blocks, dtype, graphs=graphs)
    if gpu and graphs:
        with phase("Captured the graphs"):
            runner.capture_graphs(gpu)

    pools = [[group] for group in runner.cache.groups]
    if proposer and proposer.cache:
        pools[0].append(proposer.cache.groups[0])
    return LoadedRank(model, runner, pools, capacity, proposer, failed, _lora_shapes(lora, parallel) if lora else {})


def _make_unread(config: EngineConfig, device: Device) -> Unread | None:
    """Alike on every rank, since it shapes a step's inputs."""
    if not config.speculative_config:
        return Unread(device, config.max_num_seqs) if config.async_scheduling else None
    drafts = parse_speculative_config(config.speculative_config).num_speculative_tokens
    return Unread(device, config.max_num_seqs, drafts if config.async_scheduling else 0)


def _lora_shapes(lora: LoraSlots, parallel: ParallelGroups | None) -> dict[str, tuple[int, int]]:
    shapes = dict(lora.shapes)
    for rank in range(0, parallel.split.ranks, parallel.split.tensor)[1:] if parallel else ():
        if parallel and parallel.split.rank == rank:
            parallel.send_bytes(0, json.dumps(shapes).encode())
        elif parallel and not parallel.split.rank:
            shapes |= json.loads(parallel.receive_bytes(rank))
    return shapes


def _within(checkpoint: Checkpoint, longest: int) -> Checkpoint:
    """A rotary table for a million positions would take half a gigabyte."""
    shape = checkpoint.config
    return (
        replace(checkpoint, config=replace(shape, max_len=min(shape.max_len, longest)))
        if not shape.has_learned_positions
        else checkpoint
    )
