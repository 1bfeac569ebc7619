"""What an engine needs of a vision tower."""

from typing import Protocol

from torch import Tensor

from baton.core.request import Image


class VisionTower(Protocol):
    """Only rank 0 has one."""

    def check(self, image: Image) -> None:
        """Raise InvalidRequest unless `encode` will give a vector for each of its tokens. It decodes no pixels."""

    def encode(self, image: Image) -> Tensor:
        """[its tokens, any width], on the device. The family's `forward` finds them in `Batch.images`."""

    def rehearse(self) -> None:
        """Take as much of a GPU's memory as any image can."""
