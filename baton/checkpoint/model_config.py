"""The shape of a model, in the same terms for every family."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from baton.checkpoint.experts_config import ExpertsConfig
from baton.checkpoint.fields import Fields, get_optional
from baton.checkpoint.pooling import PoolingConfig
from baton.checkpoint.quantization import Fp8Config, WeightFormats
from baton.checkpoint.registry import FAMILIES, Family
from baton.checkpoint.rope_config import RopeConfig
from baton.checkpoint.vision.config import VisionConfig
from baton.core.cache_spec import (
    DTYPE_BYTES,
    AttentionSpec,
    CacheGroup,
    CacheSpec,
    LatentSpec,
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
_MXFP4_BYTES = 18 / 32  # with a 16-bit scale for each group


@dataclass(frozen=True)
class LatentConfig:
    """What latent attention (MLA) has beside its one KV head, which is as wide as the part that turns."""

    spec: LatentSpec
    q_rank: int | None
    nope_dim: int
    value_dim: int
    top_k: int = 0
    """How many positions a token sees, or 0 for all. A layer with no indexer takes the last one's choice."""
    index_heads: int = 0

    def parameters(self, hidden_size: int, heads: int) -> int:
        spec, queries = self.spec, heads * (self.nope_dim + self.spec.rope_dim)
        of_hidden = (self.q_rank or queries) + spec.rank + spec.rope_dim + spec.index_dim + heads * self.value_dim
        of_ranks = (self.q_rank or 0) * (queries + self.index_heads * spec.index_dim)
        return hidden_size * of_hidden + of_ranks + spec.rank * heads * (self.nope_dim + self.value_dim)


@dataclass(frozen=True)
class AttentionConfig:
    num_kv_heads: int
    head_dim: int
    window: int
    rope: RopeConfig | None
    """None where nothing turns."""
    kv_source: int | None = None
    """The earlier layer whose KV it reads, if it keeps none."""
    latent: LatentConfig | None = None


LayerConfig = AttentionConfig | RecurrentSpec | None
"""None for a layer that is only an MLP."""


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    family: Family
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    layers: tuple[LayerConfig, ...]
    mlp_sizes: tuple[int, ...]
    """For each layer, of the MLP that every token passes, which may be none."""
    max_len: int
    norm_eps: float
    tied_embeddings: bool
    fp8: Fp8Config | None
    experts: ExpertsConfig | None
    settings: Fields = field(hash=False, repr=False)
    """All of the text model's fields, for what only one family reads."""
    mxfp4: bool = False
    """Whether the experts are."""
    formats: WeightFormats | None = None
    """Of any other quantized checkpoint. If some of its matrices are FP8, `fp8` is set too."""
    pooling: PoolingConfig | None = None
    generates: bool = True
    vision: VisionConfig | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attention(self) -> dict[int, AttentionConfig]:
        """By layer, for those that have it."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, AttentionConfig)}

    @property
    def has_own_family(self) -> bool:
        """Otherwise it runs through Transformers' code."""
        return self.family is FAMILIES.get(self.architecture) or self.family.is_encoder

    @property
    def has_learned_positions(self) -> bool:
        return self.family.model_type == "gpt2" or self.family.is_encoder

    @property
    def has_own_head(self) -> bool:
        """If a tied head is quantized at load, the embedding stays as it is."""
        at_load = self.formats if self.formats and self.formats.packing == "at load" else None
        return self.generates and (not self.tied_embeddings or bool(at_load and at_load.scheme_of("lm_head")))

    @property
    def longest_image_span(self) -> int:
        """Of those whose tokens attend both ways."""
        return self.vision.both_ways if self.vision else 0

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer, RecurrentSpec) for layer in self.layers)

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        windows = {each.window for each in self.attention.values()}
        slides = len(windows) == 1 or self.architecture not in _STORED_AS_ONE_GROUP

        def spec(layer: LayerConfig) -> CacheSpec | None:
            if not isinstance(layer, AttentionConfig):
                return layer
            if layer.latent:
                return layer.latent.spec
            if layer.kv_source is not None:
                return None
            if slides and layer.window < WHOLE_CONTEXT:
                return SlidingWindowSpec(layer.num_kv_heads, layer.head_dim, layer.window)
            return AttentionSpec(layer.num_kv_heads, layer.head_dim)

        return group_layers([*map(spec, self.layers)])

    def rank_groups(self, split: Split) -> tuple[CacheGroup, ...]:
        return tuple(group.for_rank(split, self.stage_layers(split)) for group in self.cache_groups)

    def stage_layers(self, split: Split) -> range:
        return range(*self._stage_bounds(split.pipeline)[split.stage : split.stage + 2])

    def check_split(self, split: Split) -> None:
        if split.ranks > 1 and not self.family.splits:
            raise BatonError(
                f"{self.architecture} runs through Transformers' code, which needs --tensor-parallel-size 1 and "
                "--pipeline-parallel-size 1."
            )
        if split.pipeline > 1 and not self.generates:
            raise BatonError("embeddings and scores need --pipeline-parallel-size 1.")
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
        if any(first == end for first, end in pairwise(self._stage_bounds(split.pipeline))):
            raise BatonError(
                f"--pipeline-parallel-size {split.pipeline} leaves a stage without layers, since layers that share "
                "an indexer stay together; choose fewer stages."
            )

    def size(self, key: str) -> int:
        """One that only some families have; 0 for the others."""
        return get_optional(self.settings, key, int) or 0

    @property
    def num_parameters(self) -> int:
        """Without norms, biases and convolutions."""
        routers = len(self.experts.layers) * self.experts.count if self.experts else 0
        tables = (self.vocab_size + routers) * self.hidden_size + self.looked_up_parameters
        return sum(self._projections.values()) + tables

    @property
    def looked_up_parameters(self) -> int:
        """In tables of which a token reads one row. Tied embeddings are also the head, so they do not count."""
        rows = self.has_own_head * self.vocab_size + self.has_learned_positions * self.max_len
        per_layer = self.size("vocab_size_per_layer_input") * self.size("hidden_size_per_layer_input")
        return rows * self.hidden_size + per_layer * self.num_layers

    @property
    def expert_parameters(self) -> int:
        experts = self.experts
        return len(experts.layers) * experts.count * experts.parameters_each if experts else 0

    @property
    def weight_bits(self) -> int:
        """Of its narrowest matrices."""
        if self.formats and self.formats.schemes:
            return min(scheme.bits for scheme in self.formats.schemes)
        return 4 if self.mxfp4 else 8 if self.fp8 else 8 * DTYPE_BYTES[self.dtype]

    def weight_bytes(self, dtype: str) -> int:
        """In memory, where all that is not quantized has this type."""
        plain = self.num_parameters - sum(count for count, _ in self._quantized.values())
        return math.ceil(sum(count * size for count, size in self._quantized.values())) + plain * DTYPE_BYTES[dtype]

    def bytes_per_weight(self, dtype: str) -> float:
        """Of an expert, or without experts of a projection, with its share of any scales. It is a mean over layers."""
        names = [name for name in self._projections if ".experts." in name] or [*self._projections]
        sizes = [self._quantized[name][1] if name in self._quantized else DTYPE_BYTES[dtype] for name in names]
        return fmean(sizes, [self._projections[name] for name in names]) if names else DTYPE_BYTES[dtype]

    def bytes_if_dequantized(self, dtype: str) -> int:
        """How much more it takes over several ranks, which cannot keep a matrix packed whose groups are scattered."""
        formats, rows = self.formats, [name for name in self._quantized if name.endswith(("o_proj", "down_proj"))]
        scattered = [name for name in rows if formats and (scheme := formats.scheme_of(name)) and scheme.actorder]
        return int(
            sum(count * (DTYPE_BYTES[dtype] - size) for count, size in map(self._quantized.__getitem__, scattered))
        )

    def _stage_bounds(self, stages: int) -> list[int]:
        """The first stage gets no more than any other, since it also has the embedding and the head."""
        last_start = min(self.num_layers * (stages - 1) // stages, self._last_possible_start)
        starts = [last_start * stage // max(1, stages - 1) for stage in range(stages)]
        latents = {index: each.latent for index, each in self.attention.items() if each.latent}
        borrowers = {index for index, each in latents.items() if each.top_k and not each.spec.index_dim}
        return [*(max(set(range(start + 1)) - borrowers) for start in starts), self.num_layers]

    @property
    def _last_possible_start(self) -> int:
        """Of a pipeline's last stage, which must hold all the layers that share KV."""
        sources = [each.kv_source for each in self.attention.values() if each.kv_source is not None]
        return min(sources, default=self.num_layers - 1)

    @cached_property
    def _quantized(self) -> dict[str, tuple[int, float]]:
        """The parameters of the projections that are, and the bytes of each one."""
        if formats := self.formats:
            head = {"lm_head": self.vocab_size * self.hidden_size} if self.has_own_head else {}
            found = ((name, count, formats.scheme_of(name)) for name, count in (self._projections | head).items())
            return {name: (count, each.bytes_per_weight(self.hidden_size)) for name, count, each in found if each}
        if self.fp8:
            size = 1 + DTYPE_BYTES["float32"] / (self.fp8.block[1] if self.fp8.block else self.hidden_size)
            return {name: (count, size) for name, count in self._projections.items()}
        in_experts = {name: count for name, count in self._projections.items() if ".experts." in name}
        return {name: (count, _MXFP4_BYTES) for name, count in in_experts.items()} if self.mxfp4 else {}

    @cached_property
    def _projections(self) -> dict[str, int]:
        """The parameters of those that checkpoints quantize alike, by the name of one of them."""
        found, hidden = dict[str, int](), self.hidden_size
        is_gated = not self.has_learned_positions and "relu2" not in self.family.activations
        for index, layer in enumerate(self.layers):
            own = self._mixer(layer) | {"per_layer_projection": 3 * self.size("hidden_size_per_layer_input") * hidden}
            mlp = "mlp"
            if (experts := self.experts) and index in experts.layers:
                down = experts.count * experts.intermediate_size * experts.width
                own["mlp.experts.0.up_proj"] = experts.count * experts.parameters_each - down
                own["mlp.experts.0.down_proj"] = down
                own["mlp.fc2_latent_proj"] = 2 * experts.width * hidden * (experts.width != hidden)
                mlp = "mlp" if self.settings.get("enable_moe_block") else "mlp.shared_experts"
            own[f"{mlp}.down_proj"] = self.mlp_sizes[index] * hidden
            own[f"{mlp}.up_proj"] = (1 + is_gated) * self.mlp_sizes[index] * hidden
            found |= {f"model.layers.{index}.{name}": count for name, count in own.items() if count}
        return found

    def _mixer(self, layer: LayerConfig) -> dict[str, int]:
        """The projections of a layer's attention, or of what it has in its place."""
        hidden, heads = self.hidden_size, self.num_heads
        if layer is None:
            return {}
        if isinstance(layer, RecurrentSpec):
            gates = {"delta_net": 2, "mamba2": 1}.get(self.family.mixer or "", layer.value_dim)
            rows = layer.key_heads * layer.conv_channels + layer.value_heads * (2 * layer.value_dim + gates)
            return {"linear_attn.out_proj": rows * hidden}
        if latent := layer.latent:
            out = heads * latent.value_dim * hidden
            return {"self_attn.kv_a_proj_with_mqa": latent.parameters(hidden, heads) - out, "self_attn.o_proj": out}
        qkv = (1 + self.family.gated_attention) * heads + 2 * layer.num_kv_heads * (layer.kv_source is None)
        return {"self_attn.q_proj": qkv * layer.head_dim * hidden, "self_attn.o_proj": heads * layer.head_dim * hidden}
