"""What the edge and the engine must agree on about a model's images."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from baton.checkpoint.fields import Fields
from baton.core.errors import BatonError

if TYPE_CHECKING:
    from PIL.Image import Image


class Layout(NamedTuple):
    """An image in a prompt."""

    text: str
    """It has the image token once for each span."""
    spans: tuple[int, ...]
    """The length of each run of tokens that take the tower's vectors."""
    grid: tuple[int, int] = (0, 0)


class VisionConfig(ABC):
    """Each family's holds Transformers' image processor, in the form that needs neither torch nor torchvision."""

    processor_class: ClassVar[str]
    """Under `transformers.models`."""
    token: ClassVar[str]
    """It stands for one vector."""
    placeholder: ClassVar[str]
    """What a chat template writes for an image, and a layout's text replaces."""
    around: ClassVar[tuple[str, str]] = ("", "")
    """What the template writes on either side of that."""
    mrope: ClassVar[bool] = False
    """An image's tokens turn by their row and column, and it takes as many positions as its longer side."""

    def __init__(self, config: Any, settings: Fields, given: Fields) -> None:
        """`config` is Transformers' of the whole model. What is `given` replaces the processor's own `settings`."""
        self.config, self.tower = config, config.vision_config
        module, _, name = self.processor_class.rpartition(".")
        make = getattr(import_module(f"transformers.models.{module}"), name)
        self.ignored = sorted(given.keys() - make.valid_kwargs.__annotations__.keys())
        settings = {key: value for key, value in settings.items() if value is not None}
        for key, value in given.items():
            is_part = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if is_part else value
        settings = {key: value for key, value in settings.items() if key not in self.ignored}
        self._settings = settings
        self.processor = make(**self.processor_settings(copy.deepcopy(settings), given))
        self.require(self.processor.do_resize, "do_resize must be true")
        self.check()

    def processor_settings(self, settings: Fields, given: Fields) -> Fields:
        return settings

    @abstractmethod
    def check(self) -> None:
        """Raise BatonError unless the tower can take what the processor makes of every image."""

    @abstractmethod
    def layout(self, height: int, width: int) -> Layout:
        """It raises ValueError for a shape that the processor refuses."""

    @property
    def both_ways(self) -> int:
        """If an image's tokens attend to each other both ways, the most that one span can have."""
        return 0

    def costliest(self, max_len: int) -> tuple[int, int]:
        """The height and width of an image that takes the tower as much memory as any."""
        return 1024, 1024

    @property
    def num_parameters(self) -> int:
        """Roughly the tower's."""
        width, inner, layers = (
            getattr(self.tower, key, 0) for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
        )
        return int(layers * width * (4 * width + 3 * inner))

    def pixels(self, picture: "Image") -> Fields:
        """The tower's inputs, as numpy arrays."""
        return dict(self.processor(picture, return_tensors="np"))

    def fingerprint(self, raw_config: Fields) -> bytes:
        """Of all that changes an image's vectors, and that is in neither its file nor the namespace of the KV."""
        outer = {key: raw_config.get(key) for key in ("vision_config", "scale_factor", "mm_tokens_per_image")}
        return hashlib.sha256(json.dumps([outer, self._settings], sort_keys=True).encode()).digest()[:16]

    @staticmethod
    def require(condition: object, message: str) -> None:
        if not condition:
            raise BatonError(message)
