"""The shape of a model, in the same terms for every family."""

import math
from dataclasses import dataclass

from baton.checkpoint.quantization import Fp8Config
from baton.checkpoint.rope_config import RopeConfig
from baton.core.cache_spec import DTYPE_BYTES, AttentionSpec, CacheGroup, CacheSpec, SlidingWindowSpec, group_layers
from baton.core.errors import BatonError
from baton.core.parallel import Split

# A sliding window that no sequence outgrows.
WHOLE_CONTEXT = 2**30


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int
    """How many each token goes to."""
    intermediate_size: int
    normalize: bool
    """Whether the shares of a token's experts are made to add up to 1."""
    layers: tuple[int, ...]
    """The others have a dense MLP."""


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_len: int
    norm_eps: float
    rope: RopeConfig | None
    """None where positions are a learned table."""
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    fp8: Fp8Config | None
    gated_mlp: bool = True
    sliding_window: int = WHOLE_CONTEXT
    sliding_layers: tuple[int, ...] = ()
    experts: ExpertsConfig | None = None

    def window(self, layer: int) -> int:
        return self.sliding_window if layer in self.sliding_layers else WHOLE_CONTEXT

    @property
    def cache_specs(self) -> tuple[CacheSpec | None, ...]:
        """For each layer. One with none reads another's cache."""
        # Where only some layers have a window, stored blocks hold every layer in one part, so none can be left out.
        if len(self.sliding_layers) == self.num_layers:
            return (SlidingWindowSpec(self.num_kv_heads, self.head_dim, self.sliding_window),) * self.num_layers
        return (AttentionSpec(self.num_kv_heads, self.head_dim),) * self.num_layers

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_layers(self.cache_specs)

    def stage_layers(self, split: Split) -> range:
        return split.layers(self.num_layers)

    def check_split(self, split: Split) -> None:
        def fits(size: int) -> bool:
            return not self.num_heads % size and not (self.num_kv_heads % size and size % self.num_kv_heads)

        if not fits(split.tensor):
            sizes = ", ".join(str(size) for size in range(1, self.num_heads + 1) if fits(size))
            raise BatonError(
                f"--tensor-parallel-size {split.tensor} does not divide this model's {self.num_heads} heads and "
                f"{self.num_kv_heads} KV heads; choose one of {sizes}."
            )
        if split.pipeline > self.num_layers:
            raise BatonError(f"--pipeline-parallel-size {split.pipeline} is more than the {self.num_layers} layers.")

    @property
    def num_parameters(self) -> int:
        """Without norms and biases."""
        tables = self.vocab_size * (1 if self.tied_embeddings else 2) + (0 if self.rope else self.max_len)
        routers = len(self.experts.layers) * self.experts.count if self.experts else 0
        return self._in_projections + (tables + routers) * self.hidden_size

    def weight_bytes(self, dtype: str) -> int:
        """In memory, where all that is not FP8 has this type."""
        if not self.fp8:
            return self.num_parameters * DTYPE_BYTES[dtype]
        scales = self._in_projections / (self.fp8.block[1] if self.fp8.block else self.hidden_size)
        others = self.num_parameters - self._in_projections
        return self._in_projections + math.ceil(scales) * DTYPE_BYTES["float32"] + others * DTYPE_BYTES[dtype]

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * DTYPE_BYTES[kv_dtype]

    @property
    def _in_projections(self) -> int:
        attention = self.num_layers * 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        inner = self.num_layers * self.intermediate_size
        if experts := self.experts:
            inner += len(experts.layers) * (experts.count * experts.intermediate_size - self.intermediate_size)
        return (attention + (3 if self.gated_mlp else 2) * inner) * self.hidden_size
