"""Text to token ids, and each token id to its bytes."""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from baton.checkpoint.files import Checkpoint, read_json
from baton.core.errors import BatonError, InvalidRequest, context_length_exceeded, first_line

MAX_TOKENIZED = 2**20
"""The most tokens of a text that is only counted, or that is to be truncated."""

_WINDOW = 2**16
_VISIBLE_ASCII = range(33, 127)
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
# DeepSeek does not mark these as special, though they begin its turns.
_TURN_TOKENS = ("<｜System｜>", "<｜User｜>", "<｜Assistant｜>")  # noqa: RUF001


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        with TemporaryDirectory() as copy:
            checkpoint.write_clean_copy(Path(copy))
            # Kimi names a class in its own code, of which tokenizer.json has all that is needed.
            settings = Path(copy, "tokenizer_config.json")
            is_kimi = settings.exists() and read_json(settings).get("tokenizer_class") == "TikTokenTokenizer"
            loader: Any = PreTrainedTokenizerFast if is_kimi else AutoTokenizer
            try:
                self.pretrained: Any = loader.from_pretrained(copy, trust_remote_code=False)
                self._backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
            except Exception as error:  # the libraries raise every kind
                raise BatonError(
                    f"cannot load the tokenizer in {checkpoint.tokenizer_folder}: {first_line(error)}"
                ) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.special_tokens = {token_id: token.content for token_id, token in self._added.items() if token.special}
        vision = checkpoint.config.vision
        reserved = (*_TURN_TOKENS, *((vision.token, vision.placeholder) if vision else ()))
        turn_tokens = {token_id: token for token_id, token in self._added.items() if token.content in reserved}
        self._backend.add_special_tokens([token.content for token in turn_tokens.values()])
        self.reserved_tokens = self.special_tokens | {token_id: each.content for token_id, each in turn_tokens.items()}
        """Those that only a template may write."""
        self.added_token_ids = {token.content: token_id for token_id, token in self._added.items()}
        self._longest_token, self._least_tokens_a_byte = _measure_vocabulary(self._backend.get_vocab())
        self._lock = threading.Lock()
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, max_len: int, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt: BOS is added where the model wants it, and special tokens may be spelled out."""
        has_bos = text.startswith(self.pretrained.bos_token or ())
        return list(self._encode(text, max_len, "prompt", add_special_tokens=add_special_tokens and not has_bos).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        with self._lock:
            return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def encode_chat(self, text: str, max_len: int, restore: Callable[[str], str] | None = None) -> list[int]:
        """A rendered chat, which has its own BOS. What `restore` puts back between special tokens is plain text."""
        encoding = self._encode(text, max_len, "messages", add_special_tokens=False)
        ids: list[int] = encoding.ids
        if restore is None:
            return ids
        spans = [(0, 0), *encoding.offsets, (len(text), len(text))]
        borders = [-1, *(index for index, token_id in enumerate(ids) if token_id in self.reserved_tokens), len(ids)]
        result = []
        for before, after in pairwise(borders):
            between = text[spans[before + 1][1] : spans[after + 1][0]]
            if (restored := restore(between)) == between:
                result += ids[before + 1 : after + 1]
            else:
                result += self._tokenize(restored, as_plain_text=True).ids + ids[after : after + 1]
        return result

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def token_text(self, token_id: int) -> str:
        """For logprobs. Part of a character is shown as escaped bytes, as OpenAI shows it."""
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def _encode(self, text: str, max_len: int, field: str, *, add_special_tokens: bool) -> Any:
        """A text that is far past `max_len` is refused without tokenizing it all. The caller checks the exact count."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"{field} is not valid Unicode: it holds a lone surrogate.", field) from error
        if len(data) > 8 * max_len and self._is_surely_longer(text, data, max_len):
            raise context_length_exceeded(max_len, f"it has {len(text)} characters", field)
        return self._tokenize(text, add_special_tokens=add_special_tokens)

    def _is_surely_longer(self, text: str, data: bytes, max_len: int) -> bool:
        if len(text) > max_len * self._longest_token:
            return True
        least, codes = 0.0, np.frombuffer(data, np.uint8)
        for start in range(0, len(codes), _WINDOW):
            if (least := least + self._least_tokens_a_byte[codes[start : start + _WINDOW]].sum()) > max_len + 1:
                return True
        count = 0
        for start in range(0, len(text) - _WINDOW, _WINDOW):
            # A cut may split one token into as many as it has characters.
            if (count := count + len(self._tokenize(text[start : start + _WINDOW])) - self._longest_token) > max_len:
                return True
        return False

    def _tokenize(self, text: str, *, add_special_tokens: bool = False, as_plain_text: bool = False) -> Any:
        with self._lock:
            self._backend.encode_special_tokens = as_plain_text
            # Only the batch call releases the GIL.
            return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _find_bytes(self, token_id: int) -> bytes:
        # Gemma 3 adds its runs of spaces as tokens, in SentencePiece's spelling, so those are decoded like any other.
        if (added := self._added.get(token_id)) and (added.special or self._byte_level or "▁" not in added.content):
            return str(added.content).encode()
        spelling = self._backend.id_to_token(token_id) or ""
        if self._byte_level:
            return b"".join(_BYTE_BY_SYMBOL.get(symbol) or symbol.encode() for symbol in spelling)
        if fallback := _BYTE_FALLBACK.fullmatch(spelling):
            return bytes.fromhex(fallback[1])
        # Decoded after another token, because SentencePiece drops the space that begins a text.
        decoded: str = self._backend.decoder.decode(["a", spelling]) if self._backend.decoder else f"a {spelling}"
        return decoded[1:].encode()


def _measure_vocabulary(spellings: Iterable[str]) -> tuple[int, NDArray[np.float64]]:
    """The longest token's length, and the least share of a token that each byte takes: one over the length of the
    longest token that has it. Only visible ASCII counts, since every kind of tokenizer spells it as itself."""
    short = 16
    long = sorted((spelling for spelling in spellings if len(spelling) > short), key=len, reverse=True)
    shares = np.zeros(256)
    for code in _VISIBLE_ASCII:
        shares[code] = 1 / next((len(spelling) for spelling in long if chr(code) in spelling), short)
    return len(long[0]) if long else short, shares


def _byte_symbols() -> dict[str, bytes]:
    """Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): bytes([byte]) for byte in range(256)}


_BYTE_BY_SYMBOL = _byte_symbols()
