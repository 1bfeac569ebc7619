"""Multi-head latent attention (MLA), which keeps one short vector for each token in place of keys and values."""

import math
from typing import cast

import torch
from torch import Tensor

from baton.checkpoint.fields import get, get_optional
from baton.checkpoint.model_config import LatentConfig
from baton.kernels.interface import Activations, Batch, Linear
from baton.kernels.latent import LATENT_NORM_EPS, IndexerWeights, LatentWeights, Selection
from baton.kernels.weight import dequantize
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder


class MultiHeadLatentAttention:
    """A rank has some of the heads, and all of the latent."""

    def __init__(
        self, build: LayerBuilder, name: str, index: int, *, interleaved: bool, indexer_interleaved: bool = False
    ) -> None:
        """Rope that is `interleaved` turns neighbours together."""
        ops, config, bias = build.ops, build.config, build.config.settings["attention_bias"]
        latent = cast(LatentConfig, config.attention[index].latent)
        spec, heads, rotary = latent.spec, build.split.share(config.num_heads), build.rotary(config.attention[index])
        q_dim, turning = latent.nope_dim + spec.rope_dim, spec.rope_dim * interleaved

        # GLM is served with its config's everywhere else, though Transformers gives it DeepSeek's.
        eps = config.norm_eps if config.family.model_type.startswith("glm") else LATENT_NORM_EPS
        self._index = index
        self._compress_q: Linear = lambda x: x
        if latent.q_rank:
            q_a = build.linear(f"{name}.q_a_proj", latent.q_rank, config.hidden_size, bias=bias)
            q_norm = ops.rms_norm(build.norm_weight(f"{name}.q_a_layernorm", latent.q_rank), eps)
            self._compress_q = lambda x: q_norm(q_a(x))
        q_rows, q_name = (
            _halves_apart(heads, q_dim, latent.nope_dim, turning),
            "q_b_proj" if latent.q_rank else "q_proj",
        )
        self._q = build.gathered(f"{name}.{q_name}", config.num_heads * q_dim, q_rows, inputs=latent.q_rank)
        kv_rows = _halves_apart(range(1), spec.rank + spec.rope_dim, spec.rank, turning)
        self._kv = build.gathered(f"{name}.kv_a_proj_with_mqa", len(kv_rows), kv_rows, bias=bias)

        expanded = {f"{name}.kv_b_proj": build.share(config.num_heads, latent.nope_dim + latent.value_dim)}
        kv_b, _ = build.column_parallel(expanded, inputs=spec.rank)
        kv_b = kv_b if isinstance(kv_b, Tensor) else dequantize(kv_b).to(getattr(torch, config.dtype))
        keys, values = (
            each.contiguous() for each in kv_b.view(len(heads), -1, spec.rank).tensor_split([latent.nope_dim], 1)
        )
        norm, scale = build.norm_weight(f"{name}.kv_a_layernorm", spec.rank), q_dim**-0.5 * _yarn_scale(build) ** 2
        self._attend = ops.latent_attention(
            LatentWeights(spec, norm, keys, values, rotary, scale, build.first_position, eps)
        )
        out = build.row_parallel(f"{name}.o_proj", build.share(config.num_heads, latent.value_dim), bias=bias)
        self._out = build.all_reduced(ops.linear(*out))
        self._indexer = None
        if spec.index_dim:
            self._indexer = _Indexer(build, f"{name}.indexer", latent, rotary, interleaved=indexer_interleaved)

    def __call__(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        return self.with_selection(x, None, batch, caches)[0]

    def with_selection(
        self, x: Activations, selection: Selection | None, batch: Batch, caches: Caches
    ) -> tuple[Activations, Selection | None]:
        """Without an indexer of its own, it keeps to an earlier layer's selection."""
        q, cache = self._compress_q(x), caches[self._index]
        if indexer := self._indexer:
            selection = indexer.select(indexer.q(q), indexer.k(x), indexer.weights(x), cache, batch)
        return self._out(self._attend(self._q(q), self._kv(x), cache, batch, selection)), selection


class _Indexer:
    """A small attention that only scores positions. Every rank has all of it, so that they choose alike."""

    def __init__(
        self, build: LayerBuilder, name: str, latent: LatentConfig, rotary: Activations, *, interleaved: bool
    ) -> None:
        spec, heads, dim = latent.spec, latent.index_heads, latent.spec.index_dim
        rows = _halves_apart(range(heads), dim, 0, spec.rope_dim * interleaved)
        self.q = build.gathered(f"{name}.wq_b", heads * dim, rows, inputs=latent.q_rank)
        self.k = build.gathered(f"{name}.wk", dim, rows[:dim])
        self.weights = build.linear(f"{name}.weights_proj", heads, build.config.hidden_size)
        norm, bias = (build.tensor(f"{name}.k_norm.{part}", dim)[rows[:dim]] for part in ("weight", "bias"))
        self.select = build.ops.indexer(
            IndexerWeights(spec, heads, latent.top_k, norm, bias, rotary, build.first_position)
        )


def _halves_apart(heads: range, head_dim: int, start: int, count: int) -> Tensor:
    """These heads' rows, with the `count` from `start` on reordered from interleaved pairs to the kernels' halves."""
    order = torch.arange(head_dim)
    order[start : start + count] = start + torch.arange(count).view(-1, 2).T.flatten()
    return (torch.arange(heads.start, heads.stop)[:, None] * head_dim + order).flatten()


def _yarn_scale(build: LayerBuilder) -> float:
    """DeepSeek applies it to the whole of each query and key, and not only to what turns."""
    rope = build.config.settings["rope_parameters"]
    if get(rope, "rope_type", str, "default") == "default":
        return 1
    factor: float = next(each.rope.factor for each in build.config.attention.values() if each.rope)
    return 1 + 0.1 * float(get_optional(rope, "mscale_all_dim", float) or 0) * math.log(max(factor, 1))
