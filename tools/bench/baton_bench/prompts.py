"""Prompts for requests that have only lengths."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from baton.checkpoint.files import read_text
from baton.core.errors import BatonError, first_line
from baton_bench.config import user_path
from baton_bench.workload import Item

_COMMON = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other "
    "into has more her two like him see time could no make than first been its who now people my made over did down"
)
_WORD_TOKEN = re.compile("[Ġ▁]([a-z]{2,})")
_MOST_WORDS, _FEWEST_WORDS = 8192, 8
_CHARACTERS_PER_TOKEN = 4


class Lexicon:
    """Words of one token each, so that a prompt has the same length as text and as ids, and draws text in answer."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer

    def count(self, text: str) -> int:
        if self.tokenizer is None:
            return -(-len(text) // _CHARACTERS_PER_TOKEN)
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def ids_by_word(self) -> dict[str, int]:
        """Empty without a tokenizer that marks the starts of words."""
        if self.tokenizer is None:
            return {}
        vocabulary = sorted(self.tokenizer.get_vocab(with_added_tokens=False).items(), key=lambda entry: entry[1])
        words = [(match[1], token) for spelling, token in vocabulary if (match := _WORD_TOKEN.fullmatch(spelling))]
        words = words[:_MOST_WORDS]
        encoded = self.tokenizer.encode_batch([f"a {word}" for word, _ in words], add_special_tokens=False)
        whole = {word: token for (word, token), each in zip(words, encoded, strict=True) if each.ids[-1] == token}
        return whole if len(whole) >= _FEWEST_WORDS else {}

    @property
    def words(self) -> list[str]:
        return list(self.ids_by_word) or _COMMON.split()


class Prompts:
    """One run's prompts. They are new in each run, or a second run would find them in the server's cache."""

    def __init__(self, prefix_block: int) -> None:
        self._block, self._run = prefix_block, secrets.randbits(64)
        self._rest = np.random.default_rng()

    def ids(self, item: Item, tokens: Sequence[int]) -> list[int]:
        return [tokens[index] for index in self._draw(item, len(tokens))]

    def text(self, item: Item, words: Sequence[str]) -> str:
        return item.text or "".join([f" {words[index]}" for index in self._draw(item, len(words))])

    def _draw(self, item: Item, choices: int) -> list[int]:
        seeds = ([self._run, name % 2**64] for name in item.prefix_ids)
        blocks = [np.random.default_rng(seed).integers(choices, size=self._block) for seed in seeds]
        rest = self._rest.integers(choices, size=max(0, item.prompt_tokens - len(blocks) * self._block))
        drawn: list[int] = np.concatenate([*blocks, rest])[: item.prompt_tokens].tolist()
        return drawn


def load_tokenizer(name: str, *, download: bool) -> Tokenizer:
    """From a tokenizer.json, its folder or its hub name."""
    from huggingface_hub import hf_hub_download

    try:
        path = user_path(name)
        if not path.exists():
            path = Path(hf_hub_download(name, "tokenizer.json", local_files_only=not download))
        tokenizer: Tokenizer = Tokenizer.from_str(read_text(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:  # the libraries raise every kind
        raise BatonError(f"cannot load the tokenizer {name}: {first_line(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
