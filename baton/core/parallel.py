"""Which part of a model each rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """The ranks of one stage are neighbours, so that they tend to share a host."""

    tensor: int = 1
    pipeline: int = 1
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def stage(self) -> int:
        return self.rank // self.tensor

    @property
    def tp_rank(self) -> int:
        """Its place among the ranks of its stage."""
        return self.rank % self.tensor

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pipeline - 1

    def share(self, count: int) -> range:
        return range(count * self.tp_rank // self.tensor, count * (self.tp_rank + 1) // self.tensor)

    def kv_heads(self, count: int) -> range:
        """Where they are fewer than the ranks, several ranks hold the same one."""
        share = self.share(count)
        return range(share.start, max(share.stop, share.start + 1))
