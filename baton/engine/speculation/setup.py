"""Builds a speculator: its weights first, and the rest once the pool's size is known."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from baton.checkpoint.speculative import Speculation
from baton.core.sampling_params import SamplingParams
from baton.engine.executor.interface import Executor
from baton.engine.inputs import filler
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk
from baton.engine.speculation.draft_model import DraftModelProposer
from baton.engine.speculation.heads import EagleProposer, MedusaProposer
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.planner import StepCosts
from baton.engine.speculation.proposer import Proposer
from baton.engine.speculation.rounds import RoundsProposer, Target
from baton.engine.speculation.speculator import Speculator
from baton.kernels.device import Gpu
from baton.kernels.interface import Ops
from baton.models.causal_lm import CausalLM
from baton.models.heads import mtp
from baton.models.heads.eagle import Eagle1, Eagle3
from baton.models.heads.interface import DraftHead
from baton.models.heads.medusa import Medusa
from baton.models.loader import load_model, make_builder

_TIMED_SIZES = (1, 2, 8, 32, 128, 256)
_TIMINGS = 3
# Once a step takes this many times the smallest, it is bound by arithmetic, and larger ones need no timing.
_LINEAR_FROM = 3


@dataclass(frozen=True)
class Drafter:
    speculation: Speculation
    model: CausalLM | DraftHead | Medusa | None

    @property
    def aux_layers(self) -> tuple[int, ...] | None:
        """What the runner must keep of each step."""
        if isinstance(self.model, DraftHead):
            return self.model.aux_layers
        return () if isinstance(self.model, Medusa) else None

    def make_proposer(self, target: Target, blocks: int, dtype: str, *, graphs: bool) -> Proposer:
        config, model, gpu = self.speculation.config, self.model, target.device
        drafts = config.num_speculative_tokens
        if model is None:
            return NgramProposer(drafts, config.prompt_lookup_min, config.prompt_lookup_max)
        proposer: RoundsProposer
        if isinstance(model, Medusa):
            proposer = MedusaProposer(model, target)
        else:
            cache = KVCache(target.ops, target.device, model.config.cache_groups, [blocks], dtype)
            if isinstance(model, DraftHead):
                proposer = EagleProposer(model, cache, target, drafts)
            else:
                proposer = DraftModelProposer(model, cache, target, drafts)
                proposer.warm_up()
        if graphs and isinstance(gpu, Gpu):
            proposer.capture_graphs(gpu)
        return proposer


def load_drafter(speculation: Speculation, target: CausalLM, ops: Ops, *, dummy: bool) -> Drafter:
    config, checkpoint = speculation.config, speculation.checkpoint
    if checkpoint is None:
        return Drafter(speculation, None)
    if config.method == "draft_model":
        return Drafter(speculation, load_model(checkpoint, ops, dummy=dummy))
    build = make_builder(checkpoint, ops, dummy=dummy)
    if config.method == "mtp":
        return Drafter(speculation, getattr(mtp, str(checkpoint.config.family.mtp))(build, target))
    if config.method == "medusa":
        return Drafter(speculation, Medusa(checkpoint, build, target, config.num_speculative_tokens))
    return Drafter(
        speculation, Eagle3(checkpoint, build, target) if config.method == "eagle3" else Eagle1(build, target)
    )


def make_speculator(proposer: Proposer, executor: Executor, *, adaptive: bool, overlaps: bool = False) -> Speculator:
    def time_a_round() -> float:
        chunk = filler(1, executor.runner.cache, SamplingParams())
        executor.sample(step := executor.forward([chunk]))()
        proposer.learn(step)
        chunk.sequence.token_ids.append(0)
        chunk, started = Chunk(chunk.sequence, 1, 2, samples=True), time.perf_counter()
        [chunk.drafts] = proposer.propose([chunk], [1])
        proposer.read_drafts([chunk])
        return time.perf_counter() - started

    rounds = [time_a_round() for _ in range(_TIMINGS)]  # the first compiles the proposer's kernels
    costs = _time_steps(executor) if adaptive else None
    return Speculator(proposer, costs, min(rounds), overlaps=overlaps)


def _time_steps(executor: Executor) -> StepCosts:
    limits = executor.runner.limits

    def seconds(make: Callable[[], list[Chunk]]) -> float:
        chunks, started = make(), time.perf_counter()
        executor.sample(executor.forward(chunks))()
        return time.perf_counter() - started

    def plain() -> list[Chunk]:
        return [
            filler(1, executor.runner.cache, SamplingParams(temperature=0)) for _ in range(min(size, limits.sequences))
        ]

    def drafted() -> list[Chunk]:
        return [filler(1, executor.runner.cache, SamplingParams(temperature=0), drafts=size - 1)]

    costs = StepCosts([], [], [])
    for size in _TIMED_SIZES:
        if size <= min(limits.tokens, limits.max_len, MAX_EXTRA_ROWS):
            timings = [(seconds(plain), seconds(drafted)) for _ in range(_TIMINGS)]
            fastest_plain, fastest_drafted = map(min, zip(*timings, strict=True))
            costs.sizes.append(size)
            costs.plain.append(fastest_plain if size <= limits.sequences else fastest_drafted)
            costs.drafted.append(fastest_drafted)
            if size > 8 and fastest_drafted > _LINEAR_FROM * costs.drafted[1]:
                break
    return costs
