"""Multi-token prediction (MTP): one more layer of the model's own kind, which was trained with it.

It shares the model's embedding and head. Where a checkpoint has several, the first makes every draft, as in vLLM.
"""

from dataclasses import replace

from torch import Tensor

from baton.core.errors import BatonError
from baton.kernels.interface import Activations, Batch
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder
from baton.models.causal_lm import CausalLM
from baton.models.heads.interface import DraftHead


class Mtp(DraftHead):
    def __init__(self, build: LayerBuilder, target: CausalLM, names: list[str]) -> None:
        """`names` are of the token's norm, the state's norm, the projection of both, and the last norm."""
        super().__init__(build := replace(build, first_position=1))  # the first token has no state before it
        if f"{names[2]}.weight" not in build.method.weights:
            raise BatonError(f"--speculative-config: the checkpoint has no MTP head, whose {names[2]} is missing.")
        self._token_norm, self._state_norm = map(build.rms_norm, names[:2])
        self._join = build.linear(names[2], self.config.hidden_size, 2 * self.config.hidden_size)
        self._layers, self._norm = [*build.layers(target.layer_class).values()], build.add_rms_norm(names[3])
        self._embedding = target.whole_embedding()
        self._head = self._embedding if target.is_tied else target.whole_head()

    def store(self, states: Tensor, batch: Batch, caches: Caches) -> None:
        first, update = self._layers[0], self._enter(batch.token_ids, states)
        first.attention(first.attention_norm(self._ops.zeros_like(update), update), batch, caches)

    def forward(self, states: Tensor, batch: Batch, caches: Caches) -> tuple[Tensor, Tensor]:
        update = self._enter(batch.token_ids, states)
        residual = self._ops.zeros_like(update)
        for layer in self._layers:
            update = layer(residual, update, batch, caches)
        hidden = self._norm(residual, update)
        return self._ops.to_torch(hidden), self._ops.to_torch(self._head(hidden))

    def _enter(self, token_ids: Tensor, states: Tensor) -> Activations:
        tokens, before = (
            self._token_norm(self._embedding.lookup(token_ids)),
            self._state_norm(self._ops.from_torch(states)),
        )
        return self._join(self._side_by_side(tokens, self._ops.to_torch(before)))


class DeepseekMtp(Mtp):
    """It is stored as the layer after the last, by GLM too."""

    def __init__(self, build: LayerBuilder, target: CausalLM) -> None:
        name = build.layer_name(target.config.num_layers)
        names = [f"{name}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        super().__init__(replace(build, layer_name=lambda _: name), target, names)


class QwenMtp(Mtp):
    def __init__(self, build: LayerBuilder, target: CausalLM) -> None:
        names = [f"model.mtp.{part}" for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
        super().__init__(replace(build, layer_name="model.mtp.layers.{}".format, norm_offset=1), target, names)


class NemotronMtp(Mtp):
    def __init__(self, build: LayerBuilder, target: CausalLM) -> None:
        build = replace(build, layer_name="model.mtp.layers.{}".format)
        names = [f"{build.layer_name(0)}.{part}" for part in ("enorm", "hnorm", "eh_proj")]
        super().__init__(build, target, [*names, f"{build.layer_name(build.config.num_layers - 1)}.final_layernorm"])
