"""Kimi's tokenizer as a tokenizer.json. It is published as tiktoken's ranks and Python code, which is not run."""

import base64
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from baton.core.errors import BatonError, first_line

RANKS = "tiktoken.model"

_RESERVED_IDS = 256
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*"))
KIMI_PATTERN = "|".join([r"[\p{Han}]+", *_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


def converted(ranks: Path, settings: Mapping[str, Any]) -> Path:
    """A tokenizer.json that lasts as long as this process. `settings` are those of tokenizer_config.json."""
    # How text is split is only in the code, so another model's ranks would give wrong tokens in silence.
    if "tokenization_kimi." not in json.dumps(settings.get("auto_map")):
        raise BatonError(f"{ranks} is not Kimi's, the only one that Baton reads; give --tokenizer a tokenizer.json.")
    return Path(_folder(ranks, json.dumps(settings.get("added_tokens_decoder") or {})).name, "tokenizer.json")


@functools.cache
def _folder(ranks: Path, added: str) -> TemporaryDirectory[str]:
    try:
        lines = (line.split() for line in ranks.read_bytes().splitlines() if line.strip())
        described = _described({base64.b64decode(token): int(rank) for token, rank in lines}, json.loads(added))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BatonError(f"cannot read {ranks} and its tokenizer_config.json: {first_line(error)}") from error
    folder = TemporaryDirectory(prefix="baton-tokenizer-")
    Path(folder.name, "tokenizer.json").write_text(json.dumps(described))
    return folder


def _described(ranks: dict[bytes, int], added: dict[str, Any]) -> dict[str, Any]:
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("tokens are missing; download the model again")
    # Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    symbols = {byte: 256 + place for place, byte in enumerate(hidden)}
    vocab = {token.decode("latin-1").translate(symbols): rank for token, rank in ranks.items()}
    # tiktoken joins whichever two neighbours make the token of the lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = max([len(ranks) + _RESERVED_IDS, *(int(token_id) + 1 for token_id in added)])
    if end > len(ranks) + 4 * _RESERVED_IDS or any(int(token_id) < len(ranks) for token_id in added):
        raise ValueError("the added tokens do not follow its ranks; download the model again")
    named = [(i, added.get(str(i), {"content": f"<|reserved_token_{i}|>"})) for i in range(len(ranks), end)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": KIMI_PATTERN}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token["content"], "special": token.get("special", True), **flags}
            for token_id, token in named
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
    }
