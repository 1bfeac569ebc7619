"""What every backend's latent attention (MLA) and sparse indexer take."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from baton.core.cache_spec import LatentSpec

# Of the norms inside DeepSeek's attention and of every indexer's, whatever the model's other norms have.
LATENT_NORM_EPS = 1e-6

Selection = Any
"""For each token of a batch, the positions that it may see, in a backend's own form. It serves later layers too."""


@dataclass(frozen=True, eq=False)
class LatentWeights:
    """On the CPU, in any float type, and of this rank's heads."""

    spec: LatentSpec
    norm: Tensor
    """[rank], of the latent's RMSNorm."""
    keys: Tensor
    """[heads, nope_dim, rank]: from a latent to the part of each head's key that does not turn."""
    values: Tensor
    """[heads, value_dim, rank]"""
    rotary: Any
    """A `table` of [positions, rope_dim]: cosines, then sines."""
    scale: float
    first: int = 0
    """As in `AttentionOptions`."""
    eps: float = LATENT_NORM_EPS


@dataclass(frozen=True, eq=False)
class IndexerWeights:
    spec: LatentSpec
    heads: int
    top_k: int
    norm: Tensor
    norm_bias: Tensor
    """[index_dim] each, of the key's LayerNorm."""
    rotary: Any
    """As in `LatentWeights`. It turns the first `rope_dim` elements of a query or a key."""
    first: int = 0
