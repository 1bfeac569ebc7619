"""Mixtures of experts. Over several ranks each gives a rank's share, for its layer to all_reduce."""

from collections.abc import Callable, Iterable, Iterator

import torch

from baton.checkpoint.experts_config import ExpertsConfig
from baton.core.errors import BatonError
from baton.kernels.interface import Activations, Linear, Router
from baton.kernels.weight import Expert, storage_of
from baton.layers.builder import LayerBuilder

ExpertReader = Callable[[LayerBuilder, str, ExpertsConfig, int], Expert]
"""Gives the builder's share of one of the experts under a name."""


def read_expert(build: LayerBuilder, name: str, config: ExpertsConfig, index: int) -> Expert:
    inner, parts = build.share(config.intermediate_size), ["up"] if config.activation == "relu2" else ["gate", "up"]
    up, _ = build.column_parallel({f"{name}.{index}.{part}_proj": inner for part in parts}, inputs=config.width)
    return Expert(up, build.row_parallel(f"{name}.{index}.down_proj", inner, outputs=config.width)[0])


def load_experts(
    build: LayerBuilder, name: str, config: ExpertsConfig, read: ExpertReader = read_expert
) -> Callable[[Activations, Activations, Activations], Activations]:
    """A rank holds a slice of every expert, or with expert parallelism some of them whole.

    The result is called as `Experts` are, and may overwrite the choice, which is the family's to make.
    """

    def each(reader: LayerBuilder, indices: Iterable[int]) -> Iterator[Expert]:
        storages = set()
        for index in indices:
            expert = read(reader, name, config, index)
            storages.add((storage_of(expert.up), storage_of(expert.down)))
            if len(storages) > 1:
                raise BatonError(
                    f"{name}.{index} is stored unlike the others; a layer's experts must share types and scaling."
                )
            yield expert

    if not (parallel := build.expert_parallel):
        return build.ops.experts(each(build, range(config.count)), config.count, config.activation)
    own = parallel.first_experts()
    experts = build.ops.experts(each(build.unsplit(), own), len(own), config.activation, build.split.tensor)
    return parallel.add(name, experts)


def router(build: LayerBuilder, name: str, config: ExpertsConfig, bias_name: str | None = None) -> Router:
    """A linear gate. `bias_name` is of the tensor that sways a choice by sigmoids."""
    if not config.sigmoid_routing:
        gate = build.linear(name, config.count, build.config.hidden_size)
        return lambda x: build.ops.top_k(gate(x), config.active, config.normalize)
    bias = build.tensor(bias_name, config.count) if bias_name else torch.zeros(config.count)
    weight = build.tensor(f"{name}.weight", config.count, build.config.hidden_size)
    return build.ops.sigmoid_router(weight, bias, config.sigmoid_routing)


def routed(build: LayerBuilder, name: str, config: ExpertsConfig, bias: str | None = None) -> Linear:
    """The `gate` and the `experts` under a name."""
    choose = router(build, f"{name}.gate", config, bias and f"{name}.{bias}")
    experts = load_experts(build, f"{name}.experts", config)
    return lambda x: experts(x, *choose(x))
