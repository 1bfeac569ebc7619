"""A chat's images. Each is a mark in its message's text until the template has run, and then it becomes its tokens."""

import binascii
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote_to_bytes

import PIL.Image

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.parse.vision import warn_of_no_images
from baton.checkpoint.vision.config import Layout, VisionConfig
from baton.checkpoint.vision.pictures import BadImage, decode, measure, to_file
from baton.core.errors import InvalidRequest, context_length_exceeded
from baton.core.request import Image
from baton.text.history import Turns
from baton.text.tokenizer import Tokenizer

MAX_IMAGE_BYTES = 20 * 2**20
MAX_REQUEST_BYTES = 32 * 2**20
MAX_REQUEST_PIXELS = 200_000_000
_UNREAD = Layout("", ())

Fetch = Callable[[str], bytes]
"""From a URL to a file of at most MAX_IMAGE_BYTES. It raises BadImage."""


def _no_fetch(url: str) -> bytes:
    raise BadImage("it must be a data URL, or a Pillow image as image_pil")


@dataclass(frozen=True)
class ImageRules:
    """How a model's chats take images."""

    vision: VisionConfig
    token_id: int
    fingerprint: bytes
    max_images: int
    fetch: Fetch
    before_decoding: Callable[[int], None]
    """It is told how many pixels, and may raise."""


def image_rules(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    fetch: Fetch = _no_fetch,
    before_decoding: Callable[[int], None] = lambda pixels: None,
) -> ImageRules | None:
    """None for a model that takes only text."""
    if not (vision := checkpoint.config.vision):
        return None
    token_id = tokenizer.added_token_ids.get(vision.token, checkpoint.vocab_size)
    if token_id >= checkpoint.vocab_size:
        warn_of_no_images(f"its vocabulary has no {vision.token}")
        return None
    PIL.Image.init()  # or each of a router's forks would load the decoders
    fingerprint = vision.fingerprint(checkpoint.raw_config)
    return ImageRules(vision, token_id, fingerprint, checkpoint.given.max_images, fetch, before_decoding)


@dataclass(eq=False)
class _Attached:
    source: object
    field: str
    is_result: bool
    data: bytes | None = None
    pixels: int = 0
    layout: Layout = _UNREAD
    is_decoded: bool = False


class Attachments:
    """One request's. Each image is fetched and decoded once, however often its chat is encoded."""

    def __init__(self, rules: ImageRules) -> None:
        self._rules, self._prefix = rules, f"x{secrets.token_hex(8)}i"
        self._marks = re.compile(f"({self._prefix}[0-9]+x)")
        self._images: dict[str, _Attached] = {}

    def attach(self, source: object, field: str, is_result: bool) -> str:
        """The mark for a URL or a Pillow image."""
        self._images[mark := f"{self._prefix}{len(self._images)}x"] = _Attached(source, field, is_result)
        return mark

    def count_tokens(self, text: str) -> int:
        """Of its images that have been read."""
        return sum(sum(self._images[mark].layout.spans) for mark in self._marks.findall(text))

    def read(self, turns: Turns, max_len: int) -> Turns:
        """Every limit is checked before any image is decoded, and every image is decoded before a worker sees it.

        An image in a tool's result that cannot be used becomes a note, and the oldest go first.
        """
        marks = self._marks_in(turns)
        own = [mark for mark in marks if not self._images[mark].is_result]
        if len(own) > (most := self._rules.max_images):
            message = f"messages has {len(own)} images, and the most is {most}; --limit-mm-per-prompt raises that."
            raise InvalidRequest(message, "messages")
        kept = (own + [mark for mark in reversed(marks) if self._images[mark].is_result])[:most]
        notes = dict.fromkeys(marks, f"a request may have {most} images, and it is one of the oldest")
        taken: list[_Attached] = []

        def keep_those_that_pass(step: Callable[[_Attached], None]) -> None:
            for mark in kept[:]:
                notes[mark] = self._attempt(step, self._images[mark])
                if notes[mark]:
                    kept.remove(mark)

        keep_those_that_pass(lambda image: self._measure(image, taken))
        if (tokens := sum(sum(image.layout.spans) for image in taken)) > max_len:
            raise context_length_exceeded(max_len, f"its images alone have {tokens} tokens", "messages")
        self._rules.before_decoding(sum(image.pixels for image in taken if not image.is_decoded))
        keep_those_that_pass(_decode)

        def noted(mark: re.Match[str]) -> str:
            return f"[image omitted: {notes[mark[0]]}]" if notes[mark[0]] else mark[0]

        return [turn | {"content": self._marks.sub(noted, turn["content"])} for turn in turns]

    def render(self, render: Callable[[Turns], str], turns: Turns) -> str:
        """The template's text, with a mark where each image goes. The template places them if it knows how."""
        roles = {turn["role"] for turn in turns if self._marks.search(turn["content"])}
        # Some know how only in the user's turns, which then keep their form and so their cached prefix.
        for placed in filter(None, dict.fromkeys([frozenset(roles), frozenset(roles & {"user"})])):
            marks = self._marks_in([turn for turn in turns if turn["role"] in placed])
            with suppress(InvalidRequest):
                forms = [(self._with_parts if turn["role"] in placed else self._inline)(turn) for turn in turns]
                first, *rest = render(forms).split(self._rules.vision.placeholder)
                if len(rest) == len(marks):
                    return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))
        return render([*map(self._inline, turns)])

    def encode(self, text: str, tokenize: Callable[[str], list[int]]) -> tuple[list[int], tuple[Image, ...]]:
        images, token_id = [self._images[mark] for mark in self._marks.findall(text)], self._rules.token_id
        short = tokenize(self._marks.sub(lambda mark: self._images[mark[0]].layout.text, text))
        if not images:
            return short, ()
        lengths = [length for image in images for length in image.layout.spans]
        places = [place for place, token in enumerate(short) if token == token_id]
        if len(places) != len(lengths):
            message = f"The chat template writes {self._rules.vision.token} where messages has no image."
            raise InvalidRequest(message, "messages")
        token_ids, spans = short[: places[0]], []
        for place, end, length in zip(places, [*places[1:], len(short)], lengths, strict=True):
            spans.append((len(token_ids), len(token_ids) + length))
            token_ids += [token_id] * length + short[place + 1 : end]
        remaining = iter(spans)
        return token_ids, tuple(self._placed(image, islice(remaining, len(image.layout.spans))) for image in images)

    def _placed(self, image: _Attached, spans: Iterable[tuple[int, int]]) -> Image:
        data = image.data or b""
        return Image(data, self._rules.fingerprint + hashlib.sha256(data).digest(), tuple(spans), image.layout.grid)

    def _marks_in(self, turns: Turns) -> list[str]:
        return [mark for turn in turns for mark in self._marks.findall(turn["content"])]

    def _inline(self, turn: dict[str, Any]) -> dict[str, Any]:
        return turn | {
            "content": self._marks.sub(lambda mark: mark[0].join(self._rules.vision.around), turn["content"])
        }

    def _with_parts(self, turn: dict[str, Any]) -> dict[str, Any]:
        if len(pieces := self._marks.split(turn["content"])) == 1:
            return turn
        parts = [
            {"type": "image"} if each in self._images else {"type": "text", "text": each} for each in pieces if each
        ]
        return turn | {"content": parts}

    @staticmethod
    def _attempt(step: Callable[[_Attached], None], image: _Attached) -> str:
        """Why a result's image cannot be used, or nothing."""
        try:
            step(image)
        except BadImage as error:
            if image.is_result:
                return str(error)
            raise InvalidRequest(f"{image.field} has an image that cannot be used: {error}.", image.field) from error
        return ""

    def _measure(self, image: _Attached, taken: list[_Attached]) -> None:
        if image.data is None:
            image.data = self._file(image.source)
        height, width = measure(image.data)
        image.pixels, together = height * width, [*taken, image]
        if sum(each.pixels for each in together) > MAX_REQUEST_PIXELS:
            raise BadImage(f"with it the request has over {MAX_REQUEST_PIXELS} pixels")
        if sum(len(each.data or b"") for each in together if isinstance(each.source, str)) > MAX_REQUEST_BYTES:
            raise BadImage(f"with it the request's images have over {MAX_REQUEST_BYTES >> 20} MiB")
        try:
            image.layout = self._rules.vision.layout(height, width)
        except ValueError as error:
            raise BadImage(f"this model cannot take one of {width} by {height} pixels") from error
        taken.append(image)

    def _file(self, source: object) -> bytes:
        if isinstance(source, PIL.Image.Image):
            return to_file(source)
        if not isinstance(source, str):
            raise BadImage("it has no URL, and this server keeps no files")
        if source[:5].lower() != "data:":
            return self._rules.fetch(source)
        header, _, content = source.partition(",")
        if 3 * len(content) > 4 * MAX_IMAGE_BYTES:
            raise BadImage(f"it has over {MAX_IMAGE_BYTES >> 20} MiB")
        try:
            content = unquote_to_bytes(content).decode() if "%" in content else content
            if not header.lower().endswith(";base64"):
                raise ValueError
            # Clients wrap lines, leave out the padding, and use the alphabet that is meant for URLs.
            return binascii.a2b_base64(content.replace("-", "+").replace("_", "/") + "==")
        except ValueError as error:
            raise BadImage("its data URL must be of the form data:image/png;base64,...") from error


def _decode(image: _Attached) -> None:
    if not image.is_decoded:
        decode(image.data or b"")
        image.is_decoded = True
