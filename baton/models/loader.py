"""From a checkpoint to its family's model."""

from dataclasses import replace
from importlib import import_module

from baton.checkpoint.files import Checkpoint
from baton.kernels.interface import Ops
from baton.layers.builder import LayerBuilder
from baton.layers.expert_parallel import ExpertParallel
from baton.layers.lora import LoraSlots
from baton.layers.parallel import ALONE, Collectives
from baton.layers.weights.linear_method import linear_method
from baton.layers.weights.sources import DummyWeights, StoredWeights
from baton.models.causal_lm import CausalLM


def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    collectives: Collectives = ALONE,
    *,
    dummy: bool = False,
    expert_parallel: ExpertParallel | None = None,
    fp8_kv: bool = False,
    lora: LoraSlots | None = None,
) -> CausalLM:
    build = make_builder(checkpoint, ops, collectives, dummy=dummy)
    return _model_class(checkpoint)(replace(build, expert_parallel=expert_parallel, fp8_kv=fp8_kv, lora=lora))


def make_builder(checkpoint: Checkpoint, ops: Ops, collectives: Collectives = ALONE, *, dummy: bool) -> LayerBuilder:
    config, renames = checkpoint.config, _model_class(checkpoint).renames
    weights = DummyWeights(config.dtype) if dummy else StoredWeights(checkpoint.weight_files, renames)
    return LayerBuilder(config, linear_method(weights, config), ops, collectives)


def _model_class(checkpoint: Checkpoint) -> type[CausalLM]:
    module, _, name = checkpoint.config.family.model.rpartition(".")
    family: type[CausalLM] = getattr(import_module(f"baton.models.{module}"), name)
    return family
