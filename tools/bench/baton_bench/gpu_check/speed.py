"""Whole engines and the sampler, beside what the same GPU reaches on a plain copy and a plain product."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import BatonError
from baton.core.step_cost import Shape
from baton.engine.engine import Engine
from baton.kernels.interface import Sampling
from baton_bench.gpu_check.bench import Bench, Finding
from baton_bench.gpu_check.models import Config
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.fit import fit_cost, worst_error
from baton_bench.latency.profile_format import profile_text
from baton_bench.latency.steps import plan_sweep, time_cases

PROFILE = "profile.json"
_DRAFTS = 3
# Temperature, top-k and top-p.
_SAMPLINGS = {
    "greedy": (0.0, 0, 1.0),
    "plain": (1.0, 0, 1.0),
    "top-p": (1.0, 0, 0.9),
    "top-k and top-p": (1.0, 20, 0.9),
}


def time_dense(bench: Bench) -> Iterator[Finding]:
    sizes, (bandwidth, flops) = bench.sizes, bench.ceilings
    text = f"a copy moves {bandwidth / 1e12:.2f} TB/s, and a product does {flops / 1e12:.0f} TFLOP/s"
    yield Finding(text, bench.ceilings._asdict())
    engine = bench.start(bench.save_config(sizes.dense))
    yield from _time_steps(bench, engine, sizes.dense)
    plain = _decode_seconds(bench, engine, rows := max(sizes.batches))
    sampled = _decode_seconds(bench, engine, rows, temperature=0.7, top_k=20, top_p=0.9, presence_penalty=1.5)
    text = f"decode, batch {rows}, with top-k, top-p and a penalty: {sampled / plain - 1:+.1%} on a greedy step"
    yield Finding(text, {"step_seconds": sampled})

    sweep = plan_sweep(engine, sizes.batches, sizes.context, sizes.long_prompt, 2 * sizes.long_prompt)
    seconds = time_cases(engine, sweep.shown + sweep.others, min(3, sizes.repeats), lambda: None)
    cost, config = fit_cost(seconds), replace(bench.config(), device="cuda")
    model, kv_tokens = parse_model_config(sizes.dense), engine.stats().kv_blocks_total * BLOCK_SIZE
    text = profile_text("Llama-3.1-8B", model, bench.gpu.info.name, config, kv_tokens, cost)
    (bench.results / PROFILE).write_text(text)
    error = worst_error(cost, seconds)
    yield Finding(
        f"{PROFILE} is within {error:.0%} of the {len(seconds)} steps that it was fitted on", {"error": error}
    )


def time_model(bench: Bench, kind: str, storage: Config) -> Iterator[Finding]:
    model, _ = getattr(bench.sizes, kind) | storage, bench.ceilings
    yield from _time_steps(bench, bench.start(bench.save_config(model)), model)


def time_speculation(bench: Bench) -> Iterator[Finding]:
    """Random weights accept no drafts, so this gives only what a step costs."""
    sizes, batches = bench.sizes, bench.sizes.batches[:3]
    head = sizes.dense | {"num_hidden_layers": 1, "draft_vocab_size": sizes.dense["vocab_size"] // 4}
    head["eagle_aux_hidden_state_layer_ids"] = [0, 1, sizes.dense["num_hidden_layers"]]
    asked = {"method": "eagle3", "model": str(bench.save_config(head)), "num_speculative_tokens": _DRAFTS}
    engine = bench.start(bench.save_config(sizes.dense), speculative_config=asked | {"adaptive": False})
    for rows in batches:
        seconds = _decode_seconds(bench, engine, rows)
        yield Finding(
            f"EAGLE-3, {_DRAFTS} drafts, batch {rows}: {1e3 * seconds:.2f} ms a step", {"step_seconds": seconds}
        )


def time_sampling(bench: Bench) -> Iterator[Finding]:
    from baton.kernels.cuda.sampling import sample

    for rows in (1, max(bench.sizes.batches)):
        logits, figures = 3 * bench.randn(rows, bench.sizes.dense["vocab_size"]).float(), {}
        for name, values in _SAMPLINGS.items():
            columns = (torch.full((rows,), value, device=logits.device) for value in (*values, 0.0))
            sampling = Sampling(*columns, torch.arange(rows, device=logits.device))  # type: ignore[call-arg]
            figures[name] = bench.seconds(lambda _: sample(logits, sampling))  # noqa: B023 - it is called at once
        each = ", ".join(f"{name} {1e6 * seconds:.0f}" for name, seconds in figures.items())
        once = 1e6 * logits.nbytes / bench.ceilings.bandwidth
        yield Finding(f"batch {rows}, in µs: {each}; reading the logits once takes {once:.0f}", figures)


def _time_steps(bench: Bench, engine: Engine, model: Config) -> Iterator[Finding]:
    sizes, (bandwidth, flops) = bench.sizes, bench.ceilings
    work = Arithmetic(parse_model_config(model), model["dtype"], model["dtype"])
    for rows in sizes.batches:
        seconds, middle = _decode_seconds(bench, engine, rows), sizes.context + sizes.steps // 2
        share = work.bytes_read(Shape.of([(middle, middle + 1)] * rows, rows)) / seconds / bandwidth
        yield Finding(
            f"decode, batch {rows}: {rows / seconds:.0f} tokens/s, {1e3 * seconds:.2f} ms, {share:.0%} of the copy",
            {"tokens_per_second": rows / seconds, "share": share},
        )
    for length in (sizes.prompt, sizes.long_prompt):
        seconds = _prompt_seconds(bench, engine, length)
        share = work.flops(Shape.of([(0, length)], 1)) / seconds / flops
        yield Finding(
            f"prefill, prompts of {length}: {length / seconds:.0f} tokens/s, {share:.0%} of the product",
            {"tokens_per_second": length / seconds, "share": share},
        )


def _decode_seconds(bench: Bench, engine: Engine, rows: int, **params: Any) -> float:
    for _ in range(rows):
        bench.add(engine, bench.tokens(bench.sizes.context), max_tokens=None, **params)
    while len(engine.step()) < rows:
        if not engine.has_requests or engine.stats().preemptions:
            raise BatonError(f"{rows} requests do not fit the KV pool at once, or their logits are not finite.")
    start = time.perf_counter()
    outputs = sum(len(engine.step()) for _ in range(bench.sizes.steps))
    seconds = time.perf_counter() - start
    engine.reset()
    return seconds * rows / outputs


def _prompt_seconds(bench: Bench, engine: Engine, length: int) -> float:
    for count in (1, -(-bench.sizes.repeats * bench.sizes.prompt // length)):  # the first round warms up
        for _ in range(count):
            bench.add(engine, bench.tokens(length), max_tokens=1)
        start = time.perf_counter()
        while engine.has_requests:
            engine.step()
    return (time.perf_counter() - start) / count
