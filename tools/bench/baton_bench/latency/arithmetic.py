"""The least that any implementation must read and compute in a step."""

from collections import Counter

from baton.checkpoint.model_config import WHOLE_CONTEXT, ModelConfig
from baton.core.cache_spec import BLOCK_SIZE, DTYPE_BYTES, RecurrentSpec
from baton.core.parallel import Split
from baton.core.step_cost import Shape, Window

# For each value of a state and each token: its decay, and a multiply and an add for the key, the update and the query.
# Mamba2 does not read its state with the key.
_STATE_FLOPS = {"delta_net": 7, "mamba2": 5}


class Arithmetic:
    """Figures are for all the ranks together, so a KV head that several hold is read by each."""

    def __init__(self, model: ModelConfig, weight_dtype: str, kv_dtype: str, tensor_parallel_size: int = 1) -> None:
        head, in_experts = model.vocab_size * model.hidden_size, model.expert_parameters
        self._active_share = model.experts.active / model.experts.count if model.experts else 1.0
        self._expert_bytes = in_experts * model.bytes_per_weight(weight_dtype)
        self._weight_bytes = model.weight_bytes(weight_dtype) - model.looked_up_parameters * DTYPE_BYTES[weight_dtype]
        multiplied = model.num_parameters - model.looked_up_parameters - in_experts * (1 - self._active_share)
        recurrent = [layer for layer in model.layers if isinstance(layer, RecurrentSpec)]
        self.token_flops = 2 * (multiplied - head) + sum(_recurrent_flops(spec, model) for spec in recurrent)
        self.row_flops = 2 * head

        block_bytes = {
            layer: tensor_parallel_size * group.block_bytes(kv_dtype) // len(group.layers)
            for group in model.rank_groups(Split(tensor_parallel_size))
            for layer in group.layers
        }
        kv_bytes: Counter[int] = Counter()
        pair_flops: Counter[int] = Counter()
        for index, layer in model.attention.items():
            source = index if layer.kv_source is None else layer.kv_source
            if latent := layer.latent:
                # Attention goes straight to the latent. What an indexer leaves out costs as what a window hides.
                spec, seen, size = (
                    latent.spec,
                    latent.top_k or WHOLE_CONTEXT,
                    tensor_parallel_size * DTYPE_BYTES[kv_dtype],
                )
                kv_bytes[seen] += size * (spec.rank + spec.rope_dim)
                pair_flops[seen] += 2 * model.num_heads * (2 * spec.rank + spec.rope_dim)
                kv_bytes[WHOLE_CONTEXT] += size * spec.index_dim
                pair_flops[WHOLE_CONTEXT] += 2 * tensor_parallel_size * latent.index_heads * spec.index_dim
                continue
            kv_bytes[layer.window] += block_bytes[source] // BLOCK_SIZE
            pair_flops[layer.window] += 4 * model.num_heads * layer.head_dim
        self.kv_bytes, self.pair_flops = kv_bytes.total(), pair_flops.total()
        self.windows = tuple(
            Window(size, kv_bytes[size] / self.kv_bytes, pair_flops[size] / self.pair_flops)
            for size in sorted(kv_bytes)
            if size < WHOLE_CONTEXT
        )
        self.state_bytes = sum(size for layer, size in block_bytes.items() if layer not in model.attention)
        self.sequence_bytes = 2 * self.state_bytes
        """A step reads each sequence's state and writes it, however many tokens it has."""

    def weight_bytes(self, tokens: int) -> float:
        """What a step reads of the weights, if tokens choose their experts evenly."""
        return self._weight_bytes - self._expert_bytes * (1 - self._active_share) ** tokens

    def bytes_read(self, shape: Shape) -> float:
        """With the states that are written back. The shape must have been made with `windows`."""
        return self.weight_bytes(shape.tokens) + self.kv_bytes * shape.context + self.sequence_bytes * shape.sequences

    def flops(self, shape: Shape) -> float:
        pairs = shape.pairs + shape.stream_pairs
        return self.token_flops * shape.tokens + self.row_flops * shape.rows + self.pair_flops * pairs


def _recurrent_flops(spec: RecurrentSpec, model: ModelConfig) -> int:
    convolution = 2 * spec.conv_width * spec.key_heads * spec.conv_channels
    return (
        convolution + _STATE_FLOPS.get(model.family.mixer or "", 0) * spec.value_heads * spec.key_dim * spec.value_dim
    )
