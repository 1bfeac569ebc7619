"""Each family's tokens for an image. They follow from its size alone, so the router resizes no pixels."""

import math
from typing import Any

from baton.checkpoint.fields import Fields
from baton.checkpoint.vision.config import Layout, VisionConfig


class Idefics3(VisionConfig):
    """An image is cut into square tiles, and a small copy of the whole follows them."""

    processor_class = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"
    token = placeholder = "<image>"

    def check(self) -> None:
        self._tile, step = self.processor.max_image_size["longest_edge"], self.tower.patch_size
        self.require(self.processor.size.longest_edge, "size must have a longest_edge")
        step *= self.config.scale_factor
        self.require(self._tile % step == 0, f"max_image_size must be a multiple of {step}")
        self._tile_tokens = (self._tile // step) ** 2

    def layout(self, height: int, width: int) -> Layout:
        rows, columns = self._tiles(height, width)
        border = "<fake_token_around_image>"
        whole = f"{border}<global-img>{self.token}{border}"
        if rows * columns == 1:
            return Layout(whole, (self._tile_tokens,))
        lines = (
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{self.token}" for column in range(columns))
            for row in range(rows)
        )
        return Layout("\n".join([*lines, "", whole]), (self._tile_tokens,) * (rows * columns + 1))

    def _tiles(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self.processor.do_image_splitting:
            return 1, 1
        height, width = get_resize_output_image_size(_blank(height, width), self.processor.size.longest_edge)
        # The longer side grows to whole tiles, and the other follows it before it does too.
        along, ratio = math.ceil(max(height, width) / self._tile), width / height
        shorter = along * self._tile / ratio if width >= height else along * self._tile * ratio
        if not (across := math.ceil(int(shorter) / self._tile)):
            raise ValueError("it is too narrow")
        return (across, along) if width >= height else (along, across)


class Qwen3VL(VisionConfig):
    """An image keeps its shape, and each square of patches is a token."""

    processor_class = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
    token = placeholder = "<|image_pad|>"
    around = "<|vision_start|>", "<|vision_end|>"
    mrope = True

    def check(self) -> None:
        own, tower = self.processor, self.tower
        sizes = tower.patch_size, tower.spatial_merge_size, tower.temporal_patch_size
        self.require((own.patch_size, own.merge_size, own.temporal_patch_size) == sizes, _OTHER_PATCHES)
        width = self.config.text_config.hidden_size
        self.require(tower.out_hidden_size == width, f"the tower's out_hidden_size must be {width}")
        self._side = own.patch_size * own.merge_size

    def layout(self, height: int, width: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size = self.processor.size
        height, width = smart_resize(height, width, self._side, size.shortest_edge, size.longest_edge)
        rows, columns = height // self._side, width // self._side
        return Layout(self.token, (rows * columns,), (rows, columns))

    def costliest(self, max_len: int) -> tuple[int, int]:
        side = math.isqrt(min(self.processor.size.longest_edge, max_len * self._side**2))
        return side, side


class Gemma3(VisionConfig):
    """An image becomes one square. With pan and scan, crops of it follow."""

    processor_class = "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"
    token, placeholder = "<image_soft_token>", "<start_of_image>"

    def processor_settings(self, settings: Fields, given: Fields) -> Fields:
        """Transformers' processor of text and images has these, and they win over the file's."""
        crops = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
        usual = {"do_pan_and_scan": False} | {f"pan_and_scan_{key}": value for key, value in crops.items()}
        return settings | {key: given.get(key, value) for key, value in usual.items()}

    def check(self) -> None:
        size, side = self.processor.size, self.tower.image_size
        self.require(size.height == size.width == side, f"size must have the tower's height and width, {side}")
        patches, tokens = side // self.tower.patch_size, math.isqrt(self.both_ways)
        self.require(tokens**2 == self.both_ways and patches % tokens == 0, "mm_tokens_per_image must fit the patches")

    @property
    def both_ways(self) -> int:
        return int(self.config.mm_tokens_per_image)

    def layout(self, height: int, width: int) -> Layout:
        own, one = self.processor, f"\n\n{self.placeholder}{self.token}<end_of_image>\n\n"
        limits = own.pan_and_scan_min_crop_size, own.pan_and_scan_max_num_crops, own.pan_and_scan_min_ratio_to_activate
        if not (crops := len(own.pan_and_scan(_blank(height, width), *limits)) if own.do_pan_and_scan else 0):
            return Layout(one, (self.both_ways,))
        text = f"Here is the original image {one} and here are some crops to help you see better "
        return Layout(text + " ".join([one] * crops), (self.both_ways,) * (1 + crops))

    def costliest(self, max_len: int) -> tuple[int, int]:
        side = self.processor.pan_and_scan_min_crop_size
        return side, side * self.processor.pan_and_scan_max_num_crops


class Gemma4(VisionConfig):
    """An image keeps its shape, and is scaled to a budget of tokens."""

    processor_class = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    token = placeholder = "<|image|>"

    def check(self) -> None:
        own, tower = self.processor, self.tower
        sizes = tower.patch_size, tower.pooling_kernel_size
        self.require((own.patch_size, own.pooling_kernel_size) == sizes, _OTHER_PATCHES)
        self.require(own.max_soft_tokens * own.pooling_kernel_size <= tower.position_embedding_size, _FEW_POSITIONS)

    @property
    def both_ways(self) -> int:
        is_both_ways: bool = self.config.text_config.use_bidirectional_attention == "vision"
        return int(self.processor.max_soft_tokens) * is_both_ways

    def layout(self, height: int, width: int) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self.processor.patch_size, self.processor.pooling_kernel_size
        most = self.processor.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, most, pool)
        return Layout(f"<|image>{self.token}<image|>", (height * width // (patch * pool) ** 2,))


class Gemma4Unified(Gemma4):
    """It has no tower to speak of: a token is a projection of its pixels."""

    def processor_settings(self, settings: Fields, given: Fields) -> Fields:
        """Its own processor needs torchvision. That joins the patches that Gemma 4 pools, so they are larger ones."""
        side = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
        return settings | {"patch_size": side, "pooling_kernel_size": 1}

    def check(self) -> None:
        self.require(self.processor.patch_size == self.tower.model_patch_size, _OTHER_PATCHES)
        self.require(self.processor.max_soft_tokens <= self.tower.mm_posemb_size, _FEW_POSITIONS)


_OTHER_PATCHES = "the processor's patches must have the sizes of the tower's"
_FEW_POSITIONS = "the tower has too few positions for max_soft_tokens"

VISION_FAMILIES: dict[str, type[VisionConfig]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], Idefics3),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], Qwen3VL),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
}
"""By model type."""


def _blank(height: int, width: int) -> Any:
    """Pixels that take no memory, for a function that reads only their shape."""
    import numpy as np

    return np.broadcast_to(np.uint8(0), (3, height, width))
