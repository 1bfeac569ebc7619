"""A step's image tokens: their vectors from the vision tower, and their positions under M-RoPE."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.core.request import Image
from baton.engine.sequence import Chunk
from baton.kernels.device import Device
from baton.kernels.interface import ImageRows
from baton.models.vision.interface import VisionTower

# For an image that lies across steps, and for another question whose hit ends in the image's last block.
_KEPT_IMAGES, _KEPT_BYTES = 256, 256 * 2**20


class ImageEncoder:
    def __init__(self, tower: VisionTower, device: Device) -> None:
        self.tower, self._device, self.runs = tower, device, 0
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()

    def run_tower(self, chunks: list[Chunk]) -> None:
        """Ahead of `rows`, which then finds every image encoded."""
        for chunk in chunks:
            for image in _images_in(chunk):
                self._encode(image)

    def rows(self, chunks: list[Chunk]) -> ImageRows | None:
        """It runs the tower only for images of which the step computes a token."""
        rows, vectors, positions, first_row, used = [], [], [], 0, set()
        for chunk in chunks:
            for image in _images_in(chunk):
                places = np.concatenate([np.arange(*span) for span in image.spans])
                first, end = places.searchsorted([chunk.start, chunk.end])
                rows.append(places[first:end] - chunk.start + first_row)
                used.add(image.digest)
                vectors.append(self._encode(image)[first:end])
                positions.append(_grid_positions(chunk.sequence.request.images, image, len(places))[first:end])
            first_row += chunk.size
        if not rows:
            return None
        self._evict(len(used))
        upload = self._device.upload
        return ImageRows(upload(np.concatenate(rows)), torch.cat(vectors), upload(np.concatenate(positions)))

    def _encode(self, image: Image) -> Tensor:
        if image.digest not in self._recent:
            self._recent[image.digest], self.runs = self.tower.encode(image), self.runs + 1
        self._recent.move_to_end(image.digest)
        return self._recent[image.digest]

    def _evict(self, in_use: int) -> None:
        """Never the newest `in_use`, which the next step may need too."""
        size = sum(vectors.nbytes for vectors in self._recent.values())
        while len(self._recent) > in_use and (len(self._recent) > _KEPT_IMAGES or size > _KEPT_BYTES):
            size -= self._recent.popitem(last=False)[1].nbytes


def rope_rows(images: Sequence[Image], positions: Any) -> Any:
    """Under M-RoPE an image takes only as many positions as its longer side, so the text after it moves up."""
    saved = ((image.spans[0][1], image.grid[0] * image.grid[1] - max(image.grid)) for image in images)
    return positions - sum((positions >= end) * count for end, count in saved)


def _images_in(chunk: Chunk) -> Iterator[Image]:
    for image in chunk.sequence.request.images:
        if chunk.start < image.spans[-1][1] and any(max(a, chunk.start) < min(b, chunk.end) for a, b in image.spans):
            yield image


def _grid_positions(images: Sequence[Image], image: Image, count: int) -> Any:
    rows, columns = np.divmod(np.arange(count), image.grid[1] or 1)
    return rope_rows(images, image.spans[0][0]) + np.stack([np.zeros_like(rows), rows, columns], axis=1)
