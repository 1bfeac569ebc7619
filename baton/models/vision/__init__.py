"""Vision towers, which are Transformers' own."""

import torch

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.parse.vision import warn_of_no_images
from baton.core.errors import BatonError
from baton.models.vision.interface import VisionTower


def load_tower(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, dummy: bool) -> VisionTower | None:
    """None if the checkpoint's cannot be used, as where a fine-tune has left it out."""
    from baton.models.vision.tower import Tower  # Transformers' models take seconds to import

    assert checkpoint.config.vision
    # Most processors have no 16-bit products, and torch is several times slower where it must emulate them.
    dtype = torch.float32 if device.type == "cpu" else dtype
    try:
        return Tower(checkpoint, checkpoint.config.vision, device, dtype, dummy=dummy)
    except BatonError as error:
        warn_of_no_images(str(error))
        return None
