"""Whether a checkpoint takes images. One whose tower cannot be used still serves text."""

import logging
from dataclasses import replace

from baton.checkpoint.auto_config import build_config
from baton.checkpoint.fields import Fields
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.pooling import Read
from baton.checkpoint.rope_config import tidy_rope
from baton.checkpoint.vision.families import VISION_FAMILIES
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError, first_line

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def with_vision(config: ModelConfig, raw: Fields, read: Read, choice: ModelChoice) -> ModelConfig:
    family = VISION_FAMILIES.get(config.family.model_type)
    if not (family and raw.get("vision_config") and choice.max_images and config.generates):
        return config
    try:
        if not config.has_own_family:
            raise BatonError("it runs through Transformers' code")
        if not (settings := read(PROCESSOR_FILES[0], dict).get("image_processor") or read(PROCESSOR_FILES[1], dict)):
            raise BatonError(f"it has no {PROCESSOR_FILES[1]}")
        whole = build_config(config.family.model_type, tidy_rope(raw), with_tower=True)
        vision = family(whole, settings, choice.mm_processor_kwargs or {})
        if min(vision.layout(480, 640).spans) < 1:
            raise BatonError("its processor leaves an image no tokens")
    except Exception as error:  # noqa: BLE001 - Transformers raises every kind
        warn_of_no_images(first_line(error))
        return config
    if vision.ignored:
        log.warning("--mm-processor-kwargs: this model's image processor has no %s", ", ".join(vision.ignored))
    return replace(config, vision=vision)


def warn_of_no_images(reason: str) -> None:
    log.warning("This model will take no images: %s. --language-model-only hides this line.", reason.rstrip("."))
