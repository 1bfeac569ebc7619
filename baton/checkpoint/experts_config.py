"""The shape of a mixture of experts, and how tokens choose among them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate * sigmoid(alpha * gate) * (up + 1), with the gate at most `limit`, and up within it on both sides."""

    alpha: float
    limit: float


ExpertActivation = Literal["silu", "gelu", "relu2"] | ClampedSwiglu
"""Only relu2, the square of a ReLU, has no gate."""


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek-V3's. An expert's score is a sigmoid. A bias is added to it for the choice, but not for the share.

    The experts lie in equal groups, each worth its two best. Only the best groups' experts can be chosen.
    """

    active: int
    groups: int = 1
    active_groups: int = 1
    normalize: bool = True
    """Whether shares are divided by their sum plus `eps`, before they are multiplied by `scale`."""
    scale: float = 1.0
    eps: float = 1e-20


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int
    """How many each token goes to."""
    width: int
    """Of their inputs and results."""
    intermediate_size: int
    activation: ExpertActivation
    normalize: bool
    """Whether the shares of a token's experts are made to add up to 1."""
    sigmoid_routing: SigmoidRouting | None
    """Without it, the shares are a softmax."""
    layers: tuple[int, ...]

    @property
    def parameters_each(self) -> int:
        return (2 if self.activation == "relu2" else 3) * self.intermediate_size * self.width
