"""Expert parallelism: each rank holds whole experts, and computes those of a token's that it has.

Attention is split by heads, so every rank has every token already, and the layer's all_reduce joins the results.
"""

import logging

import numpy as np
import torch
from torch import Tensor

from baton.config.eplb import EplbConfig
from baton.core.expert_placement import Move, Placement, first_placement, rebalance, slot_loads
from baton.kernels.interface import Activations, Experts, Ops
from baton.layers.parallel import Collectives

log = logging.getLogger(__name__)

# Tokens take turns at an expert's replicas, by their row in the step. Most counts of replicas divide this.
_TURNS = 120


class ExpertParallel:
    """Of all the layers of one rank."""

    def __init__(self, experts: int, eplb: EplbConfig | None, ops: Ops, collectives: Collectives) -> None:
        self._eplb, self._ops, self._collectives, self._steps = eplb, ops, collectives, 0
        self._placement = first_placement(experts, eplb.num_redundant_experts if eplb else 0, collectives.split.tensor)
        self._tokens = ops.to_torch(ops.table(torch.zeros(1)))
        self.layers: dict[str, PlacedExperts] = {}

    def first_experts(self) -> list[int]:
        """Those that this rank loads, in each layer."""
        own: list[int] = self._placement[self._collectives.split.tp_rank].tolist()
        return own

    def add(self, name: str, own: Experts) -> "PlacedExperts":
        self.layers[name] = PlacedExperts(
            own, self._placement, self._ops, self._collectives, self._tokens if self._eplb else None
        )
        return self.layers[name]

    def before_step(self, tokens: Tensor) -> None:
        """Every rank of the stage calls it. Layers move in different steps, so that no step waits long."""
        if eplb := self._eplb:
            self._tokens.copy_(tokens)
            for offset, (name, layer) in enumerate(sorted(self.layers.items())):
                age = self._steps - offset
                if age > 0 and not age % eplb.step_interval:
                    before, after = layer.rebalance()
                    if eplb.log_balancedness:
                        log.info("Balancedness of %s: %.2f, and %.2f after moving experts", name, before, after)
                if not self._steps or not (age + min(eplb.window_size, eplb.step_interval)) % eplb.step_interval:
                    layer.loads.zero_()
            self._steps += 1


class PlacedExperts:
    """Its tables change in place, so CUDA graphs follow the moves."""

    def __init__(
        self, own: Experts, placement: Placement, ops: Ops, collectives: Collectives, tokens: Tensor | None
    ) -> None:
        """It counts the load of a step's first `tokens`, if given. Any others are a graph's padding."""
        self._own, self.placement, self._ops, self._collectives, self._tokens = own, placement, ops, collectives, tokens
        device = own.stacks()[0].device
        self._slots = self._own_slots().to(device)
        self.loads = torch.zeros(len(self._slots), dtype=torch.int64, device=device)

    def __call__(self, x: Activations, chosen: Activations, shares: Activations) -> Activations:
        experts = self._ops.to_torch(chosen)
        rows = torch.arange(len(experts), device=experts.device)[:, None]
        if self._tokens is not None:
            self.loads.index_add_(0, experts.flatten(), (rows < self._tokens).expand_as(experts).flatten().long())
        experts.copy_(self._slots[experts, rows % _TURNS])
        return self._own(x, chosen, shares)

    def rebalance(self) -> tuple[float, float]:
        """Returns the mean load of a rank over the largest, before and after."""
        self._collectives.broadcast(self.loads)  # the ranks must not plan different moves
        loads, before = self.loads.cpu().numpy(), self.placement
        self.placement, moves = rebalance(before, loads)
        for move in moves:
            self._move(move)
        self._slots.copy_(self._own_slots())
        first, second = (slot_loads(each, loads).sum(1) for each in (before, self.placement))
        return first.mean() / max(first.max(), 1), second.mean() / max(second.max(), 1)

    def _move(self, move: Move) -> None:
        for stack in self._own.stacks():
            copies = {target: stack[slot].clone() for target, (_, slot) in move.items()}
            for target, (source, _) in move.items():
                self._collectives.broadcast(copies[target], source)
            for (rank, slot), copy in copies.items():
                if rank == self._collectives.split.tp_rank:
                    stack[slot] = copy

    def _own_slots(self) -> Tensor:
        """[experts, turns]: the slot that computes it here, or the count of slots where another rank does."""
        replicas = np.bincount(flat := self.placement.flatten())
        firsts, by_expert = replicas.cumsum() - replicas, flat.argsort(kind="stable")
        ranks, slots = np.divmod(
            by_expert[firsts[:, None] + np.arange(_TURNS) % replicas[:, None]], self.placement.shape[1]
        )
        return torch.from_numpy(np.where(ranks == self._collectives.split.tp_rank, slots, self.placement.shape[1]))
