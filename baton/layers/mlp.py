"""Gated MLPs, alone or as experts. Under tensor parallelism each gives a rank's share, for its layer to all_reduce."""

from collections.abc import Iterator

from torch import Tensor

from baton.checkpoint.experts_config import ExpertsConfig
from baton.core.errors import BatonError
from baton.kernels.interface import Activation, Activations, Experts, Linear
from baton.kernels.weight import Expert, Weight, storage_of
from baton.layers.builder import LayerBuilder


class GatedMlp:
    def __init__(
        self, build: LayerBuilder, name: str, size: int, activation: Activation = "silu", *, bias: bool = False
    ) -> None:
        self.up = build.ops.gated_linear(*_gate_and_up(build, name, size, bias=bias), activation)
        self.down = build.ops.linear(*build.row_parallel(f"{name}.down_proj", build.share(size), bias=bias))

    def __call__(self, x: Activations) -> Activations:
        return self.down(self.up(x))


def load_experts(build: LayerBuilder, name: str, config: ExpertsConfig, activation: Activation = "silu") -> Experts:
    """Each rank holds a slice of every expert. Which of them a token goes to is the family's choice."""

    def each_expert() -> Iterator[Expert]:
        size, storages = config.intermediate_size, set()
        for expert in (f"{name}.{index}" for index in range(config.count)):
            gate_up, _ = _gate_and_up(build, expert, size, bias=False)
            down, _ = build.row_parallel(f"{expert}.down_proj", build.share(size))
            storages.add((storage_of(gate_up), storage_of(down)))
            if len(storages) > 1:
                raise BatonError(f"{expert} is stored unlike {name}.0; a layer's experts must share types and scaling.")
            yield Expert(gate_up, down)

    return build.ops.experts(each_expert(), config.count, activation)


def softmax_routed(build: LayerBuilder, name: str, config: ExpertsConfig) -> Linear:
    """Experts whose shares are the softmax of a linear gate."""
    ops, gate = build.ops, build.linear(f"{name}.gate", config.count, build.config.hidden_size)
    experts = load_experts(build, f"{name}.experts", config)
    return lambda x: experts(x, *ops.top_k(gate(x), config.active, config.normalize))


def _gate_and_up(build: LayerBuilder, name: str, size: int, *, bias: bool) -> tuple[Weight, Tensor | None]:
    return build.column_parallel(dict.fromkeys([f"{name}.gate_proj", f"{name}.up_proj"], build.share(size)), bias=bias)
