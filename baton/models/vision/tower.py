"""Transformers' model with no text model in it, and the calls that turn an image into vectors."""

import re
from collections.abc import Callable
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from transformers import AutoModel

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.vision import families
from baton.checkpoint.vision.config import VisionConfig
from baton.checkpoint.vision.pictures import decode, measure
from baton.core.errors import BatonError, InvalidRequest, first_line
from baton.core.request import Image
from baton.kernels.weight import dequantize
from baton.layers.weights.formats.plain import LinearMethod
from baton.layers.weights.sources import DummyWeights, StoredWeights
from baton.models.transformers_backend.loading import assign, fill_buffers

Inputs = dict[str, Tensor]

_NOT_FOR_IMAGES = ("language_model", "text_model", "audio_tower", "embed_audio")
# From the start of a tensor's name in Transformers' model to the one that published checkpoints have.
_PUBLISHED_NAMES = {
    r"^vision_tower\.": "vision_tower.vision_model.",
    r"^embed_vision\.multimodal_embedder\.": "embed_vision.",
    r"^embed_vision\.": "vision_embedder.",
}


class Tower:
    def __init__(
        self, checkpoint: Checkpoint, vision: VisionConfig, device: torch.device, dtype: torch.dtype, *, dummy: bool
    ) -> None:
        self._vision, self._device, self._dtype = vision, device, dtype
        self._fingerprint, self._max_len = vision.fingerprint(checkpoint.raw_config), checkpoint.config.max_len
        try:
            vision.pixels(PIL.Image.new("RGB", (8, 32)))  # the processor checks most settings only when it runs
            with torch.device("meta"):
                # Naming it overrides any that the config names, which could be code on the hub.
                self._model = AutoModel.from_config(vision.config, dtype=dtype, attn_implementation="sdpa").eval()
        except Exception as error:  # each model raises what it likes
            raise BatonError(f"Transformers refuses its settings: {first_line(error)}") from error
        for name in _NOT_FOR_IMAGES:
            setattr(self._model, name, None)
        fill_buffers(self._model, device)
        _load(self._model, DummyWeights("float32") if dummy else StoredWeights(checkpoint.weight_files), device)

    def check(self, image: Image) -> None:
        if not image.digest.startswith(self._fingerprint):
            message = "The router and a worker prepare images differently; give both the same --mm-processor-kwargs."
            raise InvalidRequest(message)
        try:
            layout = self._vision.layout(*measure(image.data))
        except ValueError as error:
            raise InvalidRequest(f"An image cannot be used: {error}.") from error
        if (layout.spans, layout.grid) != (tuple(end - start for start, end in image.spans), image.grid):
            raise InvalidRequest("An image has other tokens in the prompt than this model's processor gives it.")

    def encode(self, image: Image) -> Tensor:
        return self._run(decode(image.data))

    def rehearse(self) -> None:
        self._run(PIL.Image.new("RGB", self._vision.costliest(self._max_len)[::-1]))

    @torch.no_grad()
    def _run(self, picture: PIL.Image.Image) -> Tensor:
        inputs = {name: torch.as_tensor(each).to(self._device) for name, each in self._vision.pixels(picture).items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        return _CALLS[type(self._vision)](self._model, inputs)


def _load(model: nn.Module, weights: DummyWeights | StoredWeights, device: torch.device) -> None:
    for name, empty in model.state_dict().items():
        spellings = [name, *(re.sub(start, published, name) for start, published in _PUBLISHED_NAMES.items())]
        stored = next((found for each in spellings if (found := f"model.{each}") in weights), None)
        if stored is None:
            raise BatonError(f"the checkpoint has no tensor {name}")
        shape = tuple(empty.shape) or (1,) * isinstance(weights, DummyWeights)
        tensor = dequantize(LinearMethod(weights).read(stored, shape)).view(empty.shape)
        path, _, own = name.rpartition(".")
        assign(model.get_submodule(path), own, tensor.to(device, empty.dtype))


def _idefics3(model: Any, inputs: Inputs) -> Tensor:
    """`get_image_features` would take a tile of zeros for padding, and leave it out."""
    tiles = model.vision_model(pixel_values=inputs["pixel_values"][0]).last_hidden_state
    return torch.cat([*model.connector(tiles)])


def _qwen3_vl(model: Any, inputs: Inputs) -> Tensor:
    """With DeepStack, what each of the first layers adds to a token follows its vector."""
    found = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
    return torch.cat([found.pooler_output, *found.get("deepstack_features", ())], dim=1)


def _gemma3(model: Any, inputs: Inputs) -> Tensor:
    return torch.cat([*model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output])


def _gemma4(model: Any, inputs: Inputs) -> Tensor:
    found = model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"], return_dict=True)
    return torch.cat(found.pooler_output)


_CALLS: dict[type[VisionConfig], Callable[[Any, Inputs], Tensor]] = {
    families.Idefics3: _idefics3,
    families.Qwen3VL: _qwen3_vl,
    families.Gemma3: _gemma3,
    families.Gemma4: _gemma4,
    families.Gemma4Unified: _gemma4,
}
