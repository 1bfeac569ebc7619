"""Reads adapters, checks them against the model, and keeps the latest in host memory."""

import hashlib
import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from baton.checkpoint.adapter import AdapterConfig, read_adapter_config
from baton.checkpoint.files import ADAPTER_WEIGHTS, find_adapter
from baton.config.engine import EngineConfig, ModelChoice
from baton.config.lora import MAX_NAME_LENGTH, is_adapter_name, parse_lora_modules
from baton.core.errors import BatonError, InvalidRequest
from baton.core.request import Adapter
from baton.layers.weights.shards import FLOATS, StoredTensor, list_tensors
from baton.layers.weights.sources import usual_name

log = logging.getLogger(__name__)

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    digest: str
    matrices: dict[str, Tensor]
    """As `LoraSlots.fill` takes them."""


class AdapterLibrary:
    """Any thread may use it. What it refuses is an InvalidRequest that names the adapter."""

    def __init__(
        self,
        model: ModelChoice,
        config: EngineConfig,
        shapes: Mapping[str, tuple[int, int]],
        renames: Mapping[str, str],
    ) -> None:
        """`shapes` are those of `LoraSlots`, over all ranks."""
        self._model, self._config, self._shapes, self._renames = model, config, shapes, renames
        self._root = Path(config.lora_dir).expanduser().resolve() if config.lora_dir else None
        if self._root and not self._root.is_dir():
            raise BatonError(f"--lora-dir {config.lora_dir} is not a folder.")
        self._folders: dict[Adapter, Path] = {}
        self._recent: OrderedDict[str, AdapterWeights] = OrderedDict()
        self._in_memory: WeakValueDictionary[str, AdapterWeights] = WeakValueDictionary()
        """Also those that only requests still hold."""
        self._lock = threading.Lock()
        sources = parse_lora_modules(config.lora_modules)
        if taken := [name for name in sources if name in model.names]:
            raise BatonError(f"The adapter {taken[0]!r} has the model's own name; give it another.")
        self.listed: Mapping[str, Adapter] = {name: self.open(name, source) for name, source in sources.items()}
        """Those of --lora-modules. Routers keep the list of those that are loaded later."""

    @property
    def loads_at_run_time(self) -> bool:
        return self._root is not None

    def open(self, name: str, source: str) -> Adapter:
        """From any folder or hub name, so the caller must be trusted."""
        adapter = Adapter(name, self._read(name, folder := find_adapter(source, self._model.download_dir)).digest)
        self._folders[adapter] = folder
        return adapter

    def load(self, name: str, path: str) -> Adapter:
        """From within --lora-dir, where any worker can find it again by its path."""
        if not is_adapter_name(name):
            raise InvalidRequest(f"lora_name must be printable, and 1 to {MAX_NAME_LENGTH} characters.", "lora_name")
        folder = self._within_root(path)
        return Adapter(name, self._read(name, folder).digest, str(folder.relative_to(self._root or "")))

    def weights(self, adapter: Adapter) -> AdapterWeights:
        with self._lock:
            if weights := self._in_memory.get(adapter.digest):
                return self._keep(weights)
        if not (folder := self._within_root(adapter.path) if adapter.path else self._folders.get(adapter)):
            raise InvalidRequest(f"This worker lacks the adapter {adapter.name!r}, or has another of that name.")
        if (weights := self._read(adapter.name, folder)).digest != adapter.digest:
            raise InvalidRequest(f"The files of the adapter {adapter.name!r} have changed; load it again.")
        return weights

    def _within_root(self, path: str) -> Path:
        if not self._root:
            raise InvalidRequest("Adapters can be loaded at run time only with --lora-dir.")
        try:
            folder = (self._root / path).resolve()
            if folder.is_relative_to(self._root) and folder.is_dir():
                return folder
        except (OSError, ValueError, RuntimeError):
            pass
        raise InvalidRequest(f"lora_path {path!r:.200} is no folder within --lora-dir.", "lora_path")

    def _read(self, name: str, folder: Path) -> AdapterWeights:
        try:
            config = read_adapter_config(folder, self._config.max_lora_rank)
            if not (file := folder / ADAPTER_WEIGHTS).is_file():
                raise BatonError(f"its folder has no {ADAPTER_WEIGHTS}; save it with safe_serialization=True.")
            matrices = self._matrices(list_tensors([file]), config)
        except BatonError as error:
            raise InvalidRequest(f"The adapter {name!r} cannot be served: {error}", "lora_path") from error
        if config.base and not any(Path(config.base).name in each for each in (self._model.model, *self._model.names)):
            log.warning("The adapter %r fits this model, but says that it was trained on %.200r", name, config.base)
        digest = hashlib.sha256()
        for key, matrix in sorted(matrices.items()):
            digest.update(f"{key} {[*matrix.shape]}".encode() + matrix.numpy().tobytes())
        weights = AdapterWeights(digest.hexdigest()[:32], matrices)
        with self._lock:
            return self._keep(self._in_memory.setdefault(weights.digest, weights))

    def _keep(self, weights: AdapterWeights) -> AdapterWeights:
        self._recent[weights.digest] = weights
        self._recent.move_to_end(weights.digest)
        if len(self._recent) > self._config.max_cpu_loras:
            self._recent.popitem(last=False)
        return weights

    def _matrices(self, tensors: Mapping[str, StoredTensor], config: AdapterConfig) -> dict[str, Tensor]:
        pairs: dict[str, dict[str, StoredTensor]] = {}
        for key, tensor in tensors.items():
            if not (found := _TENSOR.fullmatch(key)) or tensor.dtype not in FLOATS:
                raise BatonError(f"it holds {key:.200}, which is no LoRA matrix of a linear layer; merge it instead.")
            pairs.setdefault(found[1], {})[found[2]] = tensor
        if not pairs:
            raise BatonError(f"{ADAPTER_WEIGHTS} holds no tensor.")
        matrices, other_base = dict[str, Tensor](), f"it may be for another base model (it names {config.base!r:.200})."
        for module, pair in pairs.items():
            rank, shapes = config.rank(module), [pair[half].shape if half in pair else () for half in "AB"]
            if [len(shape) for shape in shapes] != [2, 2] or not shapes[0][0] == shapes[1][1] == rank:
                raise BatonError(f"{module:.200} has matrices of the shapes {shapes}, and its config the rank {rank}.")
            a, b = pair["A"].read().float(), pair["B"].read().float().T.contiguous() * config.scale(module)
            if not (torch.isfinite(a).all() and torch.isfinite(b).all()):
                raise BatonError(f"{module:.200} holds values that are not finite.")
            if (own := usual_name(module, self._renames)) not in self._shapes:
                if b.any():  # a vision tower's stay zeros in training on text
                    raise BatonError(f"this model has no {module:.200} that takes adapters; merge it, or {other_base}")
            elif (size := (b.shape[1], a.shape[1])) != tuple(self._shapes[own]):
                raise BatonError(f"its {module} is {size}, and the model's {tuple(self._shapes[own])}; {other_base}")
            else:
                matrices |= {f"{own}.A": a, f"{own}.B": b}
        return matrices
