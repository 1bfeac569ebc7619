"""Dense MLPs. Under tensor parallelism each gives a rank's share, for its layer to all_reduce."""

from baton.kernels.interface import Activation, Activations, Linear
from baton.layers.builder import LayerBuilder


class GatedMlp:
    def __init__(
        self, build: LayerBuilder, name: str, size: int, activation: Activation = "silu", *, bias: bool = False
    ) -> None:
        parts = dict.fromkeys([f"{name}.gate_proj", f"{name}.up_proj"], build.share(size))
        self.up = build.column_linear(parts, bias=bias, gate=activation)
        self.down = build.row_linear(f"{name}.down_proj", build.share(size), bias=bias)

    def __call__(self, x: Activations) -> Activations:
        return self.down(self.up(x))


def relu2_mlp(build: LayerBuilder, name: str, size: int, *, bias: bool = False) -> Linear:
    """With no gate."""
    up = build.activated_linear(f"{name}.up_proj", build.share(size), "relu2", bias=bias)
    down = build.row_linear(f"{name}.down_proj", build.share(size), bias=bias)
    return lambda x: down(up(x))
