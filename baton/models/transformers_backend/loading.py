"""Builds Transformers' model without weights, and then gives each matrix to a kernel as soon as it is read."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.checkpoint.auto_config import build_config
from baton.checkpoint.model_config import ModelConfig
from baton.core.errors import BatonError, first_line
from baton.core.host.heap import trim_heap
from baton.kernels.weight import Fp8Weight, Weight, dequantize
from baton.layers.builder import LayerBuilder
from baton.models.transformers_backend.modules import is_experts, use_expert_kernels, use_kernel
from baton.models.transformers_backend.tensors import ModelTensors

# Experts inside the text model that only an image's tokens reach.
_FOR_IMAGES = ".vision_moe."
# Its product is a plain one.
_LINEARS = ("Linear", "FalconLinear")


def load_transformers_model(build: LayerBuilder) -> PreTrainedModel:
    ops = build.ops
    like = ops.to_torch(ops.from_torch(torch.empty(0)))
    model: PreTrainedModel = _empty_model(build.config, like.dtype)
    wanted = _text_tensors(model)
    tensors, embedding = ModelTensors(model, build, wanted), model.get_input_embeddings()
    fill_buffers(model, like.device)
    in_float32, stacks = model._get_dtype_plan(like.dtype), dict[str, dict[str, list[Weight]]]()
    routers = build.config.experts.count if build.config.experts else 0

    for name, weight in tensors:
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        dtype = torch.float32 if any(re.search(each, name) for each in in_float32) else getattr(module, own).dtype
        if is_experts(module):
            stacks.setdefault(path, {})[own] = _unstack(weight)
            if len(stacks[path]) == len(module._parameters):
                use_expert_kernels(module, ops, stacks.pop(path))
                trim_heap()
        elif own == "weight" and module is embedding:
            use_kernel(module, ops, ops.embedding(dequantize(weight)))
        # Models read a router's weight themselves, to multiply in float32.
        elif own == "weight" and type(module).__name__ in _LINEARS and dtype == like.dtype and len(weight) != routers:
            use_kernel(module, ops, ops.linear(weight))
            trim_heap()
        else:
            assign(module, own, dequantize(weight).to(like.device, dtype).view(getattr(module, own).shape))

    for name, source in tensors.tied.items():
        (path, _, own), (source_path, _, source_own) = name.rpartition("."), source.rpartition(".")
        module, other = model.get_submodule(path), model.get_submodule(source_path)
        if own == "weight" and "kernel" in vars(other):
            use_kernel(module, ops, vars(other)["kernel"])
        else:
            assign(module, own, getattr(other, source_own))
    _drop_unused(model, wanted)
    model.eval()
    return model


def _empty_model(config: ModelConfig, dtype: torch.dtype) -> Any:
    own = build_config(config.family.model_type, config.settings["transformers_config"])
    try:
        with torch.device("meta"):
            # Naming both overrides any that the config names, which could be code on the hub.
            implementations = {"attn_implementation": "eager", "experts_implementation": "eager"}
            return getattr(transformers, config.architecture)._from_config(own, dtype=dtype, **implementations)
    except Exception as error:  # each model raises what it likes
        raise BatonError(f"Transformers cannot build the model of this config.json: {first_line(error)}") from error


def _text_tensors(model: PreTrainedModel) -> set[str]:
    """Of a multimodal model, those of its decoder and its head."""
    if model.config.get_text_config() is model.config:
        return set(model.state_dict())
    parts = model.get_decoder(), model.get_output_embeddings()
    paths = tuple(f"{path}." for path, module in model.named_modules() if module in parts)
    return {name for name in model.state_dict() if name.startswith(paths) and _FOR_IMAGES not in name}


def fill_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Those that no checkpoint holds, such as rope's frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, torch.empty_like(buffer, device=device))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    model.initialize_weights()


def _drop_unused(model: nn.Module, wanted: set[str]) -> None:
    """Or the model would take its device from a tower that has none."""
    for name in model.state_dict().keys() - wanted:
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, None)


def assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if name in module._parameters else tensor)


def _unstack(stack: Weight) -> list[Weight]:
    if isinstance(stack, Tensor):
        return list(stack)
    return [Fp8Weight(values, scales, stack.group) for values, scales in zip(stack.values, stack.scales, strict=True)]
