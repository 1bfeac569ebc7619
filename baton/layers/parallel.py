"""The other ranks of a stage, as a layer sees them, and the tables that are split by token among them."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.core.parallel import Split
from baton.kernels.interface import Activations, Embedding, Linear, Ops


class Collectives:
    """Those of a rank that is alone."""

    split = Split()

    def all_reduce(self, x: Tensor) -> None:
        """In place, over the ranks."""

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Each rank's, which all have one shape."""
        return [x]

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        """The values of the stage's rank `source` replace the others'."""


ALONE = Collectives()


class VocabParallelHead:
    def __init__(self, own: Linear, vocab_size: int, ops: Ops, collectives: Collectives) -> None:
        self._own, self._ops, self._collectives, size = own, ops, collectives, collectives.split.tensor
        self._widths = [len(Split(size, rank=rank).share(vocab_size)) for rank in range(size)]

    def __call__(self, hidden: Activations) -> Activations:
        own = self._ops.to_torch(self._own(hidden))
        padded = self._collectives.all_gather(functional.pad(own, (0, max(self._widths) - own.shape[1])))
        pieces = [piece[:, :width] for piece, width in zip(padded, self._widths, strict=True)]
        return self._ops.from_torch(torch.cat(pieces, dim=1))


class VocabParallelEmbedding(VocabParallelHead):
    def __init__(self, own: Embedding, vocab_size: int, ops: Ops, collectives: Collectives) -> None:
        super().__init__(own, vocab_size, ops, collectives)
        self._table, self._tokens = own, collectives.split.share(vocab_size)

    def lookup(self, token_ids: Tensor) -> Activations:
        nearest = token_ids.clamp(self._tokens.start, self._tokens.stop - 1)
        vectors = self._table.lookup(nearest - self._tokens.start)
        self._collectives.all_reduce(self._ops.to_torch(vectors).masked_fill_((nearest != token_ids)[:, None], 0))
        return vectors
