"""Trials of the operations that take each token by itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertsConfig
from baton.checkpoint.quantization import Scheme
from baton.checkpoint.registry import SILU
from baton.kernels.interface import MOST_GRAPHED_TOKENS, Activation, Linear, Lora, Penalties, Sampling
from baton.kernels.self_check.trial import Trial, whole_groups
from baton.kernels.weight import MXFP4_GROUP, Expert, QuantizedWeight, Weight

# For one matrix, so that a product takes each of its tiles.
_ROW_COUNTS = (3, 40, 70)
# So many that integers and FP4 are dequantized first.
_MANY_ROWS = 260


def norm(trial: Trial) -> Iterator[Tensor]:
    ops, model = trial.ops, trial.model
    weight, residual, update = trial.random(model.hidden_size), *trial.random(2, 3, model.hidden_size)
    residual = residual.clone()
    yield ops.add_norm(weight, model.norm_eps)(residual, update.clone())
    yield residual
    yield ops.rms_norm(weight, model.norm_eps)(residual)
    for kv_heads, dim in trial.attention_kinds:
        head_norm = ops.head_norm(trial.random(trial.heads + kv_heads, dim), model.norm_eps)
        yield head_norm(trial.random(3, (trial.heads + 2 * kv_heads) * dim))


def linear(trial: Trial) -> Iterator[Tensor]:
    for scheme in trial.schemes:
        width = whole_groups(trial.model.hidden_size, scheme)
        layer = trial.ops.linear(weight := trial.weight(48, width, scheme), trial.random(48))
        for rows in (*_ROW_COUNTS, _MANY_ROWS) if isinstance(weight, QuantizedWeight) else _ROW_COUNTS:
            yield layer(trial.random(rows, width))


def gated_linear(trial: Trial) -> Iterator[Tensor]:
    activation: Activation = "silu" if trial.model.family.activations == SILU else "gelu"
    return _up_projections(trial, 2, lambda weight: trial.ops.gated_linear(weight, None, activation))


def relu2_linear(trial: Trial) -> Iterator[Tensor]:
    return _up_projections(trial, 1, trial.ops.relu2_linear)


def _up_projections(trial: Trial, sides: int, build: Callable[[Weight], Linear]) -> Iterator[Tensor]:
    for scheme in trial.schemes:
        width = whole_groups(16, scheme)
        layer = build(trial.weight(sides * len(trial.split.share(trial.model.intermediate_size)), width, scheme))
        for rows in _ROW_COUNTS[:2]:
            yield layer(trial.random(rows, width))


def lora(trial: Trial) -> Iterator[Tensor]:
    """Three adapters of unlike ranks, of which one leaves a part alone, beside tokens that have none."""
    most, width, ends = trial.lora_rank, trial.model.hidden_size, (160, 176, 208)
    ranks = torch.tensor([[most] * 3, [1, 0, 1], [-(-most // 2)] * 3], dtype=torch.int32)
    is_used = (torch.arange(most) < ranks[:, :, None])[..., None].to(trial.device)
    a, b = trial.random(3, 3, most, width) * is_used / width**0.5, trial.random(3, most, ends[-1]) / most**0.5
    token_slots = torch.tensor([2, -1, 0, 1, *[0] * 30, *[-1] * 33, 1, 1, 2], device=trial.device)
    adapters = Lora(a, b, ranks.to(trial.device), ends, token_slots)
    layer = trial.ops.lora_linear(trial.weight(ends[-1], width, None), None, adapters)
    for rows in _ROW_COUNTS[::2]:
        yield layer(trial.random(rows, width))


def grouped_experts(trial: Trial) -> Iterator[Tensor]:
    return experts(trial, MOST_GRAPHED_TOKENS + 1)


def experts(trial: Trial, least_tokens: int = 0) -> Iterator[Tensor]:
    if not (config := trial.model.experts):
        return
    if config.sigmoid_routing:
        weight = (trial.on_host(config.count, trial.model.hidden_size) / trial.model.hidden_size**0.5).to(trial.dtype)
        router = trial.ops.sigmoid_router(weight, trial.on_host(config.count) / 4, config.sigmoid_routing)
        few = trial.random(_ROW_COUNTS[0], trial.model.hidden_size)  # among many, rounding would tip some choice
        for rows in _ROW_COUNTS:
            chosen, shares = router(few.repeat(rows // len(few), 1))
            yield from (chosen.long(), shares)
    for scheme in [Scheme("mxfp4", MXFP4_GROUP)] if trial.model.mxfp4 else trial.schemes:
        yield from _experts(trial, config, scheme and replace(scheme, actorder=False), least_tokens)


def _experts(trial: Trial, config: ExpertsConfig, scheme: Scheme | None, least_tokens: int) -> Iterator[Tensor]:
    """As many as the model has, but narrow: at full size they would be gigabytes. The last is on another rank."""
    sizes = len(trial.split.share(config.intermediate_size)), config.width
    inner, width = (whole_groups(min(size + -size % MXFP4_GROUP, 256), scheme) for size in sizes)
    shapes = (inner if config.activation == "relu2" else 2 * inner, width), (width, inner)

    def expert() -> Expert:
        up, down = (trial.weight(*shape, scheme) for shape in shapes)
        if isinstance(config.activation, ClampedSwiglu):
            return Expert(up, down, trial.on_host(len(up)) / 2, trial.on_host(len(down)) / 2)
        return Expert(up, down)

    here = max(1, config.count - 1)
    layer = trial.ops.experts((expert() for _ in range(here)), here, config.activation)
    counts = 3, *(rows * config.count // config.active for rows in _ROW_COUNTS[1:])
    for tokens in [max(least_tokens, counts[-1])] if least_tokens else counts:
        routes = trial.ops.top_k(2 * trial.random(tokens, config.count), config.active, config.normalize)
        yield layer(trial.random(tokens, width), *routes)


def products(trial: Trial) -> Iterator[Tensor]:
    yield from linear(trial)
    yield from experts(trial)


def sample(trial: Trial) -> Iterator[Tensor]:
    columns = [0.0, 1.0, 0.7, 1.0], [0, 0, 20, 0], [1.0, 1.0, 0.8, 1.0], [0.0, 0.0, 0.0, 0.05], [0, -7, 2**40, 3]
    sampling = Sampling(*(torch.tensor(column, device=trial.device) for column in columns))
    logits = 3 * trial.random(4, trial.vocab_size).float()
    yield trial.ops.sample(logits, sampling)
    counts = trial.random(2, trial.vocab_size).abs().int()
    amounts = [3, 1], [0, 1], [1.3, 1.0], [0.0, 0.5], [0.0, -0.25], [[2, -1, -1], [5, 0, 5]]
    trial.ops.penalize(logits, Penalties(counts, *(torch.tensor(each, device=logits.device) for each in amounts)))
    yield logits
