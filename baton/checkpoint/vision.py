"""How a model takes images."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    mrope: bool = False
    """An image's tokens turn by their row and column, and it takes as many positions as its longer side."""
    both_ways: int = 0
    """If an image's tokens attend to each other both ways, the most that one can have."""
