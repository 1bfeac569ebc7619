"""Times an engine's steps of known shapes. The prefix cache supplies their contexts, so each is computed only once."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from baton.core.cache_spec import BLOCK_SIZE, CacheSpec, RecurrentSpec
from baton.core.errors import BatonError
from baton.core.request import Finish, Request
from baton.core.sampling_params import SamplingParams
from baton.core.step_cost import Shape, Window
from baton.engine.engine import Engine
from baton.engine.kv_cache.groups import PoolConfig

_DECODE_STEPS, _ATTEMPTS = 4, 3


@dataclass(frozen=True)
class Case:
    contexts: tuple[int, ...]
    """The cached tokens of each sequence, in whole blocks."""
    tokens: int = 1
    """What each computes in a step."""
    windows: tuple[Window, ...] = ()

    @property
    def shape(self) -> Shape:
        # A stream's first step is not timed, and it grows during the others.
        grown = 1 + _DECODE_STEPS // 2 if self.tokens == 1 else 0
        spans = [(each + grown, each + grown + self.tokens) for each in self.contexts]
        return Shape.of(spans, len(spans), self.windows)

    def fits(self, pools: Sequence[PoolConfig]) -> bool:
        """Whether all of it can run at once, each sequence from a checkpoint that stays cached."""

        def blocks(spec: CacheSpec, context: int) -> int:
            if isinstance(spec, RecurrentSpec):
                return 2
            return -(-(context + self.tokens) // BLOCK_SIZE) - spec.first_needed(context)

        return all(sum(blocks(pool.spec, each) for each in self.contexts) <= pool.num_blocks for pool in pools)


@dataclass(frozen=True)
class Sweep:
    shown: list[Case]
    others: list[Case]
    """They only tell a fit's costs apart."""

    def with_windows(self, windows: tuple[Window, ...]) -> "Sweep":
        return Sweep(*([replace(case, windows=windows) for case in cases] for cases in (self.shown, self.others)))

    def within(self, pools: Sequence[PoolConfig]) -> "Sweep":
        return Sweep(*([case for case in cases if case.fits(pools)] for cases in (self.shown, self.others)))


def plan_sweep(engine: Engine, batches: Sequence[int], context: int, budget: int, long_context: int) -> Sweep:
    pool, max_len = engine.stats().kv_blocks_total * BLOCK_SIZE, engine.limits.max_len
    context = _whole_blocks(context + BLOCK_SIZE - 1)
    if context + BLOCK_SIZE > max_len:
        raise BatonError(f"--input-len must be {_whole_blocks(max_len) - BLOCK_SIZE} or less here, not {context}.")
    prompts = [size for size in (BLOCK_SIZE << power for power in range(20)) if size < min(budget, max_len // 2)]
    prompts.append(largest := max(2, min(budget, max_len // 2)))
    # A round's prompts must not push the contexts out of the cache.
    need = max(batches) * (context + BLOCK_SIZE) + 2 * sum(prompts) + 4 * largest
    if need > pool:
        raise BatonError(
            f"the sweep needs {need} tokens of KV, and the pool holds {pool}; lower --batch-sizes or --input-len, or "
            f"pass --num-gpu-blocks-override {-(-need // BLOCK_SIZE)}."
        )
    long = _whole_blocks(min(long_context, max_len - largest - BLOCK_SIZE, (pool - need) // 3))
    half = _whole_blocks(long // 2)
    mixed = (long, half, half, half, *[context] * max(batches))
    others = [Case((long,), largest), Case((half,), largest), Case((long,), prompts[0]), Case((long,))]
    for rows in (min(4, max(batches)), max(batches)):
        others += [Case(mixed[:rows]), Case((0,) * rows)]
    shown = [Case((context,) * rows) for rows in batches] + [Case((0,), size) for size in prompts]
    return Sweep(shown, [case for case in dict.fromkeys(others) if case not in shown])


def time_cases(
    engine: Engine, cases: list[Case], rounds: int, on_case: Callable[[], object], *, is_recurrent: bool = False
) -> dict[Shape, float]:
    """The median seconds of each one's step. They take turns, so that a slow spell of the machine hits them alike."""
    driver = _Driver(engine, cases, is_recurrent=is_recurrent)
    times: dict[Shape, list[float]] = {}
    for case in cases * rounds:
        times.setdefault(case.shape, []).append(driver.time(case))
        on_case()
    return {shape: median(seconds) for shape, seconds in times.items()}


class _Driver:
    def __init__(self, engine: Engine, cases: list[Case], *, is_recurrent: bool) -> None:
        self._is_recurrent = is_recurrent
        self._engine, self._ids, self._random = engine, itertools.count(), random.Random(0)
        lengths = map(max, itertools.zip_longest((0,), *(case.contexts for case in cases), fillvalue=0))
        self._contexts = [self._tokens(length) for length in lengths]

    def time(self, case: Case) -> float:
        cached = [context[:length] for context, length in zip(self._contexts, case.contexts, strict=False)]
        for _ in range(_ATTEMPTS):
            # A window or a state is hit only where a prompt has ended, and only until other blocks push it out.
            self._run([[*context, 0] for context in cached if context], 1)
            if (seconds := self._time_on(cached, case.tokens)) is not None:
                return seconds
        raise BatonError("the pools cannot keep the sweep's contexts cached; lower --batch-sizes or --input-len.")

    def _time_on(self, contexts: list[list[int]], tokens: int) -> float | None:
        """None if a context had to be computed again."""
        # A step of a recurrent model ends at the prompt's checkpoint. So one more token is given a step of its own,
        # which is then timed alone and taken off.
        has_last_step = self._is_recurrent and tokens > BLOCK_SIZE
        prompts = [context + self._tokens(tokens + has_last_step) for context in contexts]
        hits = self._engine.stats().prefix_cache_hits
        ends = self._run(prompts, 1 if tokens > 1 else 1 + _DECODE_STEPS)
        if self._engine.stats().prefix_cache_hits - hits < sum(map(len, contexts)):
            return None
        if tokens == 1:
            return (ends[-1] - ends[-1 - _DECODE_STEPS]) / _DECODE_STEPS
        return ends[-1] - (min(self._run(prompts, 1)[-1], ends[-1] / 2) if has_last_step else 0)

    def _run(self, prompts: list[list[int]], max_tokens: int) -> list[float]:
        """When each step's tokens came."""
        engine, params = self._engine, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        for prompt in prompts:
            engine.add(Request(id=next(self._ids), token_ids=prompt, prompt_len=len(prompt), params=params))
        start, ends = time.perf_counter(), []
        while engine.has_requests:
            if outputs := engine.step():
                ends.append(time.perf_counter() - start)
            if any(output.finish is Finish.NOT_FINITE for output in outputs):
                raise BatonError("the model's logits are not finite; try another --dtype.")
        return ends

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._engine.limits.vocab_size), k=count)


def _whole_blocks(tokens: int) -> int:
    return max(0, tokens) // BLOCK_SIZE * BLOCK_SIZE
