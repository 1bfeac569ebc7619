"""How a checkpoint's matrices are quantized, in the same terms for every format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from baton.core.errors import BatonError

Kind = Literal["fp8", "int8", "int4", "nvfp4", "mxfp4"]
# The words that some families' checkpoints have in place of the usual ones.
_DIALECTS: tuple[dict[str, str], ...] = (
    {},
    {"self_attn": "mixer", "linear_attn": "mixer", "mlp": "mixer"},
    {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    {"linear_attn": "conv", "o_proj": "out_proj", "shared_experts": "shared_expert"},
)
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.")
# Kernels take a row's columns this many at a time.
_LEAST_GROUP = 16
_MATCH_SECONDS = 1


@dataclass(frozen=True)
class Fp8Config:
    """Which matrices are 8-bit, and whether each has one scale, one a row or one a block, shows in the tensors.

    Activations take their scales from their own values, so stored ones are not read.
    """

    block: tuple[int, int] | None
    """The rows and columns that share a scale."""
    w8a8: bool = True
    """Whether the checkpoint was made for FP8 activations too."""


@dataclass(frozen=True)
class Scheme:
    kind: Kind
    group: int = 0
    """How many of a row's columns share a scale, or 0 for all."""
    symmetric: bool = True
    actorder: bool = False
    """Whether a tensor says which group each column is in."""

    def __post_init__(self) -> None:
        if self.kind != "fp8" and self.group % _LEAST_GROUP:
            raise BatonError(
                f"the group size {self.group} is not supported; choose a model with a multiple of {_LEAST_GROUP}."
            )

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("fp8", "int8") else 4

    def bytes_per_weight(self, columns: int) -> float:
        """In memory, with its share of the scales and zero points."""
        each_group = 4 if self.kind == "fp8" else 2 + (not self.symmetric)
        return self.bits / 8 + each_group / (self.group or columns) + 4 * (self.kind == "nvfp4") / columns


Rule = tuple[Any, Scheme | None]
"""For the modules whose names start with a match. None leaves them in 16 bits."""


@dataclass(frozen=True)
class WeightFormats:
    """A stored matrix shows by its tensors which scheme it has. The rules are for when there are no tensors to see."""

    packing: Literal["compressed-tensors", "modelopt", "awq", "gptq", "gptq_v2", "at load"]
    rules: tuple[Rule, ...]
    """The first that matches decides."""

    @cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        return tuple(dict.fromkeys(scheme for _, scheme in self.rules if scheme))

    def scheme_of(self, module: str) -> Scheme | None:
        """By its usual name, such as `model.layers.0.mlp.down_proj`."""
        names = _spellings(module)
        return next((scheme for pattern, scheme in self.rules if any(_matches(pattern, name) for name in names)), None)


def by_regex(pattern: str, scheme: Scheme | None) -> Rule:
    import regex  # unlike re, it can give up. It comes with Transformers, which a stock PyTorch image may lack

    try:
        return regex.compile(pattern), scheme
    except (regex.error, RecursionError, OverflowError) as error:
        raise BatonError(f"config.json: {pattern!r:.60} is not a regular expression: {error}.") from error


def by_names(names: Iterable[str], scheme: Scheme | None, *, anywhere: bool = False) -> Rule:
    """These modules and all inside them. A `*` stands for anything."""
    choices = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names) or "(?!)"
    start = r"(.*\.)?" if anywhere else ""
    return by_regex(rf"{start}(?:{choices})(\.|$)", scheme)


def _matches(pattern: Any, name: str) -> bool:
    try:
        return bool(pattern.match(name, timeout=_MATCH_SECONDS))
    except TimeoutError as error:
        raise BatonError(f"config.json: the pattern {pattern.pattern!r:.60} takes too long to match.") from error


def _spellings(module: str) -> set[str]:
    if not module.startswith("model."):
        return {module, f"language_model.{module}"}
    words = module.split(".")[1:]
    names = {".".join(dialect.get(word, word) for word in words) for dialect in _DIALECTS}
    names.add(".".join(words).replace(".mlp.experts.", ".experts."))  # Gemma 4's lie beside its MLP
    return {root + name for root in _ROOTS for name in names}
