"""Medusa: heads on the model's final hidden state, each of which guesses one token further ahead."""

from itertools import count, takewhile

from torch import Tensor
from torch.nn import functional

from baton.checkpoint.fields import get
from baton.checkpoint.files import Checkpoint
from baton.core.errors import BatonError
from baton.layers.builder import LayerBuilder
from baton.models.causal_lm import CausalLM

# The names of a head's blocks and of its projection: as Medusa's authors save them, then as vLLM does.
_LAYOUTS = [
    *((f"{prefix}{{head}}.{{block}}.linear", f"{prefix}{{head}}.{{blocks}}") for prefix in ("", "medusa_head.")),
    *((f"{p}blocks.{{head}}.layers.{{block}}", f"{p}lm_heads.{{head}}") for p in ("", "medusa_heads.")),
]


class Medusa:
    def __init__(self, checkpoint: Checkpoint, build: LayerBuilder, target: CausalLM, most_heads: int) -> None:
        raw, weights, hidden = checkpoint.raw_config, build.method.weights, build.config.hidden_size
        self._ops, self.hidden_size = build.ops, hidden
        layouts = [layout for layout in _LAYOUTS if f"{layout[0].format(head=0, block=0)}.weight" in weights]
        if not layouts:
            raise BatonError(f"{checkpoint.folder} has no Medusa heads: no tensor is named like 0.0.linear.weight.")
        block, last = layouts[0]
        blocks = get(raw, "medusa_num_layers", int, get(raw, "num_hidden_layers", int, 1))
        heads = takewhile(lambda i: i < most_heads and f"{block.format(head=i, block=0)}.weight" in weights, count())
        # Some have no projections of their own, and use the model's.
        shared = None if f"{last.format(head=0, blocks=blocks)}.weight" in weights else target.whole_head()
        self._heads = []
        for head in heads:
            names = [block.format(head=head, block=index) for index in range(blocks)]
            layers = [build.linear(name, hidden, hidden, bias=f"{name}.bias" in weights) for name in names]
            own = last.format(head=head, blocks=blocks)
            self._heads.append((layers, shared or build.head(own)))

    def __len__(self) -> int:
        return len(self._heads)

    def logits(self, head: int, hidden: Tensor) -> Tensor:
        ops, (layers, last) = self._ops, self._heads[head]
        for layer in layers:
            hidden = hidden + functional.silu(ops.to_torch(layer(ops.from_torch(hidden))))
        return ops.to_torch(last(ops.from_torch(hidden)))
