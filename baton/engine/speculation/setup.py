"""Builds a speculator: its weights first, and the rest once the pool's size is known."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from baton.checkpoint.speculative import Speculation
from baton.core.sampling_params import SamplingParams
from baton.engine.inputs import StepLimits, filler
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Runner
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk
from baton.engine.speculation.draft_model import DraftModelProposer
from baton.engine.speculation.heads import EagleProposer, MedusaProposer
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.planner import StepCosts
from baton.engine.speculation.proposer import Proposer
from baton.engine.speculation.speculator import Speculator
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import Ops
from baton.models import load_model, open_weights
from baton.models.decoder import Decoder
from baton.models.eagle import Eagle, Eagle1, Eagle3
from baton.models.medusa import Medusa

_TIMED_SIZES = (1, 2, 8, 32, 128, 256)
_TIMINGS = 3
# Once a step takes this many times the smallest, it is bound by arithmetic, and larger ones need no timing.
_LINEAR_FROM = 3


@dataclass(frozen=True)
class Drafter:
    speculation: Speculation
    model: Decoder | Eagle | Medusa | None

    @property
    def taps(self) -> tuple[int, ...] | None:
        """What the runner must keep of each step."""
        return self.model.taps if isinstance(self.model, Eagle) else () if isinstance(self.model, Medusa) else None

    def make_proposer(
        self, ops: Ops, device: Device, limits: StepLimits, vocab_size: int, blocks: int, dtype: str, *, graphs: bool
    ) -> Proposer:
        config, model = self.speculation.config, self.model
        drafts = config.num_speculative_tokens
        if model is None:
            return NgramProposer(drafts, config.prompt_lookup_min, config.prompt_lookup_max)
        if isinstance(model, Medusa):
            return MedusaProposer(model, ops, device, vocab_size)
        if isinstance(model, Eagle):
            cache = KVCache(ops, device, [model.kv_shape], blocks, dtype, "eagle")
            return EagleProposer(model, cache, ops, device, limits, vocab_size, drafts)
        runner = Runner(model, ops, device, KVCache(ops, device, model.kv_shapes, blocks, dtype), limits, vocab_size)
        runner.warm_up([1, limits.sequences] if isinstance(device, Gpu) else [])
        if graphs and isinstance(device, Gpu):
            runner.capture_graphs(device)
        return DraftModelProposer(runner, drafts, limits.tokens, model.config.max_len)


def load_drafter(speculation: Speculation, target: Decoder, ops: Ops, *, dummy: bool) -> Drafter:
    config, checkpoint = speculation.config, speculation.checkpoint
    if checkpoint is None:
        return Drafter(speculation, None)
    if config.method == "draft_model":
        return Drafter(speculation, load_model(checkpoint, ops, dummy=dummy))
    weights = open_weights(checkpoint, dummy=dummy)
    if config.method == "medusa":
        return Drafter(speculation, Medusa(checkpoint, weights, ops, target, config.num_speculative_tokens))
    return Drafter(speculation, (Eagle3 if config.method == "eagle3" else Eagle1)(checkpoint, weights, ops, target))


def make_speculator(
    proposer: Proposer, runner: Runner, limits: StepLimits, block: int, *, adaptive: bool
) -> Speculator:
    """`block` is the spare one."""

    def time_a_round() -> float:
        chunk = filler(1, block, SamplingParams())
        runner.sample(step := runner.forward([chunk]))()
        proposer.learn(step, {})
        chunk.sequence.token_ids.append(0)
        started = time.perf_counter()
        proposer.propose([Chunk(chunk.sequence, 1, 2, samples=True)], [1])
        return time.perf_counter() - started

    rounds = [time_a_round() for _ in range(_TIMINGS)]  # the first compiles the proposer's kernels
    return Speculator(proposer, _time_steps(runner, limits, block) if adaptive else None, min(rounds))


def _time_steps(runner: Runner, limits: StepLimits, block: int) -> StepCosts:
    def seconds(make: Callable[[], list[Chunk]]) -> float:
        chunks, started = make(), time.perf_counter()
        runner.sample(runner.forward(chunks))()
        return time.perf_counter() - started

    def plain() -> list[Chunk]:
        return [filler(1, block, SamplingParams(temperature=0)) for _ in range(min(size, limits.sequences))]

    def drafted() -> list[Chunk]:
        return [filler(1, block, SamplingParams(temperature=0), drafts=size - 1)]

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
