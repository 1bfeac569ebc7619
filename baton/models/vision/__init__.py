"""Vision towers, which are Transformers' own."""

import torch

from baton.checkpoint.files import Checkpoint
from baton.models.vision.interface import VisionTower


def load_tower(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, dummy: bool) -> VisionTower:
    raise NotImplementedError
