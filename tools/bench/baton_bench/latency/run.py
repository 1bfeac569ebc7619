"""`baton bench latency`: an engine's steps against the machine's roofline."""

import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tqdm import tqdm

from baton.checkpoint.files import Checkpoint, open_checkpoint
from baton.config.engine import EngineConfig, ModelChoice
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import BatonError
from baton.core.host.machine import usable_cores
from baton.core.step_cost import Shape
from baton.engine.defaults import settle_defaults
from baton.engine.start import start_engine
from baton.kernels.device import Device, Gpu, open_device
from baton_bench.config import OutputConfig, SweepConfig
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.fit import fit_cost, worst_error
from baton_bench.latency.pools import pools_with
from baton_bench.latency.profile_format import profile_text
from baton_bench.latency.report import draw_sweep, judge_steps, print_sweep
from baton_bench.latency.roofline import measure_roofline
from baton_bench.latency.steps import plan_sweep, time_cases
from baton_bench.results.output import check_output, save, write_text
from baton_bench.results.report import say

_LARGEST_BATCH, _LONG_CONTEXT = {"cpu": 32, "cuda": 256}, {"cpu": 2048, "cuda": 16384}
_POOR_FIT = 0.25


@dataclass(frozen=True)
class _Timings:
    seconds: Mapping[Shape, float]
    shown: list[Shape]
    kv_tokens: int


def bench_latency(model: ModelChoice, config: EngineConfig, sweep: SweepConfig, output: OutputConfig) -> None:
    if config.speculative_config or config.pipeline_parallel_size > 1 or not config.enable_prefix_caching:
        raise BatonError("`baton bench latency` times plain steps: no speculation or pipeline, and prefix caching on.")
    check_output(output, None, [("--save-profile", sweep.save_profile)])
    checkpoint = open_checkpoint(model, weights=not config.dummy_weights)
    device = open_device(config.device)
    gpu_info = device.info if isinstance(device, Gpu) else None
    config = settle_defaults(config, checkpoint.config, gpu_info)
    sweep = replace(sweep, batch_sizes=_batch_sizes(sweep, config))
    threads, gpus = min(config.threads or usable_cores(), usable_cores()), config.tensor_parallel_size
    hardware = gpu_info.name if gpu_info else _processor()
    title = f"{model.name} on " + (f"{gpus} x {hardware}" if gpu_info else f"{hardware}, {threads} threads")
    say(title)

    roofline = measure_roofline(device, threads, gpus if gpu_info else 1)  # before the engine takes a GPU's memory
    work = Arithmetic(checkpoint.config, config.dtype if gpu_info else checkpoint.config.dtype, config.kv_dtype, gpus)
    timings = _time(checkpoint, replace(config, threads=threads), device, sweep, work)
    roofline, rows = judge_steps({shape: timings.seconds[shape] for shape in timings.shown}, work, roofline)
    print_sweep(roofline, rows)
    peaks = {name: peak._asdict() for name, peak in vars(roofline).items()}
    asked = {"model": model.name, "hardware": hardware, "engine": asdict(config), "sweep": asdict(sweep)}
    result = {**asked, "roofline": peaks, "steps": [asdict(row) for row in rows]}
    save(output, "latency", result, lambda canvas: draw_sweep(canvas, title, rows))
    if sweep.save_profile is None:
        return

    cost = fit_cost(timings.seconds)
    profile = profile_text(
        model.name, checkpoint.config, hardware, replace(config, threads=threads), timings.kv_tokens, cost
    )
    write_text(sweep.save_profile, profile)
    error = worst_error(cost, timings.seconds)
    say("", f"The profile is in {sweep.save_profile}. It is within {error:.0%} of every step that it was fitted on.")
    if error > _POOR_FIT:
        say("That is too far to plan with. Measure again while the machine is idle, or raise --num-iters.")


def _batch_sizes(sweep: SweepConfig, config: EngineConfig) -> tuple[int, ...]:
    most = min(_LARGEST_BATCH[config.device], config.max_num_seqs)
    sizes = sorted({*sweep.batch_sizes} or {most, *(2**power for power in range(most.bit_length()))})
    if sizes[-1] > config.max_num_seqs:
        raise BatonError(
            f"a step holds {config.max_num_seqs} streams at most, not {sizes[-1]}; lower --batch-sizes, or raise "
            "--max-num-seqs and --max-num-batched-tokens."
        )
    return tuple(sizes)


def _time(
    checkpoint: Checkpoint, config: EngineConfig, device: Device, sweep: SweepConfig, work: Arithmetic
) -> _Timings:
    engine = start_engine(checkpoint, config, device=device)
    if engine.failed_kernels:
        say(f"Slow kernels stand in for these, which failed their check: {', '.join(engine.failed_kernels)}.")
    budget, long_context = config.max_num_batched_tokens or 0, _LONG_CONTEXT[config.device]
    blocks, model = engine.stats().kv_blocks_total, checkpoint.config
    whole = plan_sweep(engine, sweep.batch_sizes, sweep.input_len, budget, long_context).with_windows(work.windows)
    plan = whole.within(pools_with(blocks, config, model))
    if not any(case.tokens == 1 for case in plan.shown):
        raise BatonError("the pools of windows or states hold none of these batches; lower --batch-sizes.")
    if left_out := len(whole.shown) - len(plan.shown):
        say(f"The pools of windows or states are too small for {left_out} of the largest steps, which are left out.")
    cases = plan.shown if sweep.save_profile is None else plan.shown + plan.others
    with tqdm(total=len(cases) * sweep.num_iters, unit="case", disable=None, leave=False) as bar:
        seconds = time_cases(engine, cases, sweep.num_iters, bar.update, is_recurrent=model.is_recurrent)
    return _Timings(seconds, [case.shape for case in plan.shown], blocks * BLOCK_SIZE)


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
