"""The shape of a model, in the same terms for every family."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from baton.checkpoint.fields import Fields, get_optional
from baton.checkpoint.quantization import Fp8Config
from baton.checkpoint.registry import FAMILIES
from baton.checkpoint.rope_config import RopeConfig
from baton.core.cache_spec import (
    DTYPE_BYTES,
    AttentionSpec,
    CacheGroup,
    CacheSpec,
    RecurrentSpec,
    SlidingWindowSpec,
    group_layers,
)
from baton.core.errors import BatonError
from baton.core.parallel import Split

# A sliding window that no sequence outgrows.
WHOLE_CONTEXT = 2**30
# Their stored blocks hold every layer in one part, so a window on only some layers cannot free any.
_STORED_AS_ONE_GROUP = ("MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


@dataclass(frozen=True)
class AttentionConfig:
    num_kv_heads: int
    head_dim: int
    window: int
    rope: RopeConfig | None
    """None where positions are a learned table."""
    kv_source: int | None = None
    """The earlier layer whose KV it reads, if it keeps none."""


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int
    """How many each token goes to."""
    intermediate_size: int
    normalize: bool
    """Whether the shares of a token's experts are made to add up to 1."""
    layers: tuple[int, ...]
    """The others have only a dense MLP."""


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    layers: tuple[AttentionConfig | RecurrentSpec, ...]
    max_len: int
    norm_eps: float
    tied_embeddings: bool
    fp8: Fp8Config | None
    experts: ExpertsConfig | None
    settings: Fields = field(hash=False, repr=False)
    """All of the text model's fields, for what only one family reads."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attention(self) -> dict[int, AttentionConfig]:
        """By layer, for those that have it."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, AttentionConfig)}

    @property
    def has_rope(self) -> bool:
        return "rope_parameters" in self.settings

    @property
    def is_recurrent(self) -> bool:
        return len(self.attention) < self.num_layers

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        windows = {each.window for each in self.attention.values()}
        slides = len(windows) == 1 or self.architecture not in _STORED_AS_ONE_GROUP

        def spec(layer: AttentionConfig | RecurrentSpec) -> CacheSpec | None:
            if isinstance(layer, RecurrentSpec):
                return layer
            if layer.kv_source is not None:
                return None
            if slides and layer.window < WHOLE_CONTEXT:
                return SlidingWindowSpec(layer.num_kv_heads, layer.head_dim, layer.window)
            return AttentionSpec(layer.num_kv_heads, layer.head_dim)

        return group_layers([*map(spec, self.layers)])

    def rank_groups(self, split: Split) -> tuple[CacheGroup, ...]:
        return tuple(group.for_rank(split, self.stage_layers(split)) for group in self.cache_groups)

    def stage_layers(self, split: Split) -> range:
        """The first stage gets no more than any other, since it also has the embedding and the head."""
        last_start = min(self.num_layers * (split.pipeline - 1) // split.pipeline, self._last_possible_start)
        if split.is_last_stage:
            return range(last_start, self.num_layers)
        return range(*(last_start * stage // (split.pipeline - 1) for stage in (split.stage, split.stage + 1)))

    def check_split(self, split: Split) -> None:
        kv_heads = sorted({each.num_kv_heads for each in self.attention.values()})
        key_heads = sorted({layer.key_heads for layer in self.layers if isinstance(layer, RecurrentSpec)})

        def fits(size: int) -> bool:
            divides = not any(heads % size for heads in (self.num_heads, *key_heads))
            return divides and not any(heads % size and size % heads for heads in kv_heads)

        if not fits(split.tensor):
            sizes = ", ".join(str(size) for size in range(1, self.num_heads + 1) if fits(size))
            others = [f"{heads} KV heads" for heads in kv_heads] + [f"{heads} linear key heads" for heads in key_heads]
            raise BatonError(
                f"--tensor-parallel-size {split.tensor} does not divide this model's {self.num_heads} heads and "
                f"{' and '.join(others)}; choose one of {sizes}."
            )
        if split.pipeline > (most := self._last_possible_start + 1):
            what = "layers" if most == self.num_layers else "stages that this model's shared KV allows"
            raise BatonError(f"--pipeline-parallel-size {split.pipeline} is more than the {most} {what}.")

    def size(self, key: str) -> int:
        """One that only some families have; 0 for the others."""
        return get_optional(self.settings, key, int) or 0

    def dense_mlp_size(self, layer: int) -> int:
        """Of the MLP that every token passes, which beside experts may be none."""
        if self.experts and layer in self.experts.layers and not self.settings.get("enable_moe_block"):
            return self.size("shared_expert_intermediate_size")
        is_doubled = self.settings.get("use_double_wide_mlp") and self.attention[layer].kv_source is not None
        return self.intermediate_size * (2 if is_doubled else 1)

    @property
    def num_parameters(self) -> int:
        """Without norms, biases and convolutions."""
        routers = len(self.experts.layers) * self.experts.count if self.experts else 0
        return self._in_projections + (self.vocab_size + routers) * self.hidden_size + self.looked_up_parameters

    @property
    def looked_up_parameters(self) -> int:
        """In tables of which a token reads one row. Tied embeddings are also the head, so they do not count."""
        rows = (0 if self.tied_embeddings else self.vocab_size) + (0 if self.has_rope else self.max_len)
        per_layer = self.size("vocab_size_per_layer_input") * self.size("hidden_size_per_layer_input")
        return rows * self.hidden_size + per_layer * self.num_layers

    @property
    def expert_parameters(self) -> int:
        experts = self.experts
        return 3 * len(experts.layers) * experts.count * experts.intermediate_size * self.hidden_size if experts else 0

    def weight_bytes(self, dtype: str) -> int:
        """In memory, where all that is not FP8 has this type."""
        if not self.fp8:
            return self.num_parameters * DTYPE_BYTES[dtype]
        scales = self._in_projections / (self.fp8.block[1] if self.fp8.block else self.hidden_size)
        others = self.num_parameters - self._in_projections
        return self._in_projections + math.ceil(scales) * DTYPE_BYTES["float32"] + others * DTYPE_BYTES[dtype]

    @property
    def _last_possible_start(self) -> int:
        """Of a pipeline's last stage, which must hold all the layers that share KV."""
        sources = [each.kv_source for each in self.attention.values() if each.kv_source is not None]
        return min(sources, default=self.num_layers - 1)

    @cached_property
    def _in_projections(self) -> int:
        rows = 3 * self.num_layers * self.size("hidden_size_per_layer_input")
        for index, layer in enumerate(self.layers):
            rows += (3 if self.has_rope else 2) * self.dense_mlp_size(index)  # only GPT-2's MLP has no gate
            if isinstance(layer, RecurrentSpec):
                rows += layer.key_heads * layer.conv_channels + 2 * layer.value_heads * (layer.value_dim + 1)
            else:
                heads = (2 + FAMILIES[self.architecture].gated_attention) * self.num_heads
                rows += (heads + 2 * layer.num_kv_heads * (layer.kv_source is None)) * layer.head_dim
        return rows * self.hidden_size + self.expert_parameters
