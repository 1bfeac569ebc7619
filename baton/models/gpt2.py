"""GPT-2: learned positions, LayerNorm, a GELU MLP, and biases throughout."""

from baton.checkpoint.model_config import ModelConfig
from baton.kernels.fp8 import Weight, dequantize
from baton.kernels.interface import AddNorm, Attention, Linear, Ops
from baton.models.decoder import Decoder
from baton.models.peers import Peers
from baton.models.weights import ALL, Weights

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_NAMES = {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "model.norm": "model.ln_f",
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    **dict.fromkeys(_QKV, "attn.c_attn"),
    "self_attn.o_proj": "attn.c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


class Gpt2(Decoder):
    checked_ops = ()

    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, peers: Peers) -> None:
        super().__init__(config, _UnderLlamaNames(weights), ops, peers)

    def make_norm(self, name: str) -> AddNorm:
        return self.parts.layer_norm(name)

    def make_attention(self, name: str, layer: int) -> Attention:
        return self.parts.attention(name, qkv_bias=True, out_bias=True)

    def make_mlp(self, name: str, layer: int) -> Linear:
        return self.parts.gelu_mlp(name, bias=True)


class _UnderLlamaNames:
    """GPT-2 stores a projection as [inputs, outputs], and the query, key and value side by side as one."""

    def __init__(self, stored: Weights) -> None:
        self._stored = stored
        self._prefix = "" if "wte.weight" in stored else "transformer."  # the first checkpoints have none

    def __contains__(self, name: str) -> bool:
        return self._rename(name) in self._stored

    def get(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        for index, part in enumerate(_QKV):
            if part in name:
                start, end, _ = rows.indices(width := shape[0])
                shape, rows = (3 * width, *shape[1:]), slice(index * width + start, index * width + end)
        if name.endswith("_proj.weight"):
            return dequantize(self._stored.get(self._rename(name), shape[::-1], columns, rows)).T
        return self._stored.get(self._rename(name), shape, rows, columns)

    def _rename(self, name: str) -> str:
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        return name.replace("model.", self._prefix)
