"""A checkpoint's tensors under the names and in the shapes that Transformers' model has, a few at a time."""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from baton.core.errors import BatonError, first_line
from baton.kernels.weight import Fp8Weight, Weight, dequantize, storage_of
from baton.layers.builder import LayerBuilder
from baton.layers.weights.linear_method import linear_method
from baton.layers.weights.shards import StoredTensor
from baton.layers.weights.sources import StoredWeights

_SCALES = ("_scale_inv", "_scale")


@dataclass
class _Recipe:
    """The stored tensors that make one of the model's, and perhaps its siblings."""

    converter: WeightConverter | None
    sources: list[tuple[Any, StoredTensor]] = field(default_factory=list)
    """Each after the converter's pattern that it matched."""


class ModelTensors:
    def __init__(self, model: PreTrainedModel, build: LayerBuilder, wanted: Collection[str]) -> None:
        self._model, self._build, self._weights = model, build, build.method.weights
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in wanted}
        recipes = _find_recipes(model, self._weights) if isinstance(self._weights, StoredWeights) else {}
        self._recipes = {name: recipe for name, recipe in recipes.items() if name in wanted}
        self.tied = {name: source for name, source in model.all_tied_weights_keys.items() if self._tie(name, source)}
        """Those that are not read, and the tensor that each is."""

    def __iter__(self) -> Iterator[tuple[str, Weight]]:
        missing = self._shapes.keys() - self.tied.keys()
        for name, weight in self._stored() if isinstance(self._weights, StoredWeights) else self._dummies():
            if name in missing:
                shape = tuple((weight if isinstance(weight, Tensor) else weight.values).shape)
                if shape != self._shapes[name] and (shape, self._shapes[name]) != ((1,), ()):
                    implied = list(self._shapes[name])
                    raise BatonError(f"the tensor {name} is {list(shape)}, but config.json implies {implied}.")
                missing.remove(name)
                yield name, weight
        if missing:
            raise BatonError(f"the checkpoint has no tensor {min(missing)}; download the model again.")

    def _tie(self, name: str, source: str) -> bool:
        """As in Transformers, tied tensors may be stored under either name, and two that differ are not tied."""
        if name not in self._shapes or source not in self._shapes:
            return False
        if name in self._recipes:
            both = self._recipes[name], self._recipes.setdefault(source, self._recipes[name])
            if both[0] is not both[1] and self._weights.differ(*(each.sources[0][1].name for each in both)):
                return False
            del self._recipes[name]
        return True

    def _dummies(self) -> Iterator[tuple[str, Weight]]:
        for name, shape in self._shapes.items():
            if len(shape) == 3:
                yield name, _stack([self._build.method.read(f"{n}.{name}.weight", shape[1:]) for n in range(shape[0])])
            elif name not in self.tied:
                yield name, self._build.method.read(name, shape or (1,))

    def _stored(self) -> Iterator[tuple[str, Weight]]:
        for name, recipe in self._recipes.items():
            parts = [self._read(stored) for _, stored in recipe.sources]
            if not recipe.converter:
                yield name, parts.pop()
            elif not (narrow := _all_fp8(parts)) or any(
                isinstance(op, Transpose) for op in recipe.converter.operations
            ):
                yield from self._convert(name, recipe, [dequantize(parts.pop(0)) for _ in recipe.sources]).items()
            else:  # each row has its own scales, so they can be moved as the rows are
                values = self._convert(name, recipe, [each.values for each in narrow])
                scales = self._convert(name, recipe, [each.scales for each in narrow])
                yield from ((key, Fp8Weight(values[key], scales[key], narrow[0].group)) for key in values)

    def _read(self, stored: StoredTensor) -> Weight:
        if len(stored.shape) == 3 and stored.dtype == "F8_E4M3" and isinstance(self._weights, StoredWeights):
            method = linear_method(_Unstacked(self._weights, stored), self._build.config)
            return _stack([method.read(f"{stored.name}[{n}]", stored.shape[1:]) for n in range(stored.shape[0])])
        return self._build.method.read(stored.name, stored.shape)

    def _convert(self, name: str, recipe: _Recipe, tensors: list[Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(recipe.converter)
        for pattern, stored in recipe.sources:
            converter.add_tensor(name, stored.name, pattern, tensors.pop(0))
        try:
            made = converter.convert(name, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            first = recipe.sources[0][1].name
            raise BatonError(f"{first} and its siblings do not make {name}: {first_line(error)}") from error
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


class _Unstacked(StoredWeights):
    """The matrices of one stack and their scales, for a linear method to read one at a time."""

    def __init__(self, weights: StoredWeights, stack: StoredTensor) -> None:
        scales, count = weights.find(*(stack.name + ending for ending in _SCALES)), stack.shape[0]
        if scales.shape[:1] != (count,):
            raise BatonError(f"the tensor {scales.name} is {list(scales.shape)}, but there are {count} experts.")
        self._tensors = {}
        for whole, ending in ((stack, ""), (scales, _SCALES[0])):
            one = replace(whole, num_bytes=whole.num_bytes // count, shape=whole.shape[1:])
            for n in range(count):
                self._tensors[f"{stack.name}[{n}]{ending}"] = replace(one, offset=one.offset + n * one.num_bytes)


def _find_recipes(model: PreTrainedModel, weights: StoredWeights) -> dict[str, _Recipe]:
    """It follows Transformers' own loader, which would hold the whole model in host memory, and in one type."""
    transforms, names = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern: Mapping[Any, WeightConverter] = {key: each for each in converters for key in each.source_patterns}
    recipes: dict[str, _Recipe] = {}
    for key in sorted(weights.stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        recipes.setdefault(name, _Recipe(by_pattern.get(pattern))).sources.append((pattern, weights.stored[key]))
    return recipes


def _all_fp8(weights: list[Weight]) -> list[Fp8Weight] | None:
    narrow = [each for each in weights if isinstance(each, Fp8Weight)]
    return narrow if narrow and len(set(map(storage_of, weights))) == 1 else None


def _stack(weights: list[Weight]) -> Weight:
    if narrow := _all_fp8(weights):
        values, scales = torch.stack([each.values for each in narrow]), torch.stack([each.scales for each in narrow])
        return Fp8Weight(values, scales, narrow[0].group)
    return torch.stack([*map(dequantize, weights)])
