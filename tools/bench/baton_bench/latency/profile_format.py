"""What a profile holds. Writing one needs no pydantic, which a stock PyTorch image lacks."""

import json
from dataclasses import asdict

from baton.checkpoint.model_config import WHOLE_CONTEXT, ModelConfig
from baton.config.engine import EngineConfig
from baton.core.step_cost import StepCost
from baton_bench.latency.arithmetic import Arithmetic

FORMAT = 1


def profile_text(
    name: str, model: ModelConfig, hardware: str, config: EngineConfig, kv_tokens: int, cost: StepCost
) -> str:
    """`config` must have its device, type and threads settled."""
    profile = {
        "format": FORMAT,
        "model": name,
        "shape": shape_of(model),
        "device": config.device,
        "hardware": hardware,
        "kv_dtype": config.kv_dtype,
        "tensor_parallel_size": config.tensor_parallel_size,
        "kv_tokens": kv_tokens,
        "threads": 1 if config.device == "cuda" else config.threads,
        "fit": {field: value for field, value in asdict(cost).items() if field != "per_sequence"},
    }
    return json.dumps(profile, indent=1) + "\n"


def shape_of(model: ModelConfig) -> dict[str, int]:
    """Models that agree in these cost the same, whatever they are called."""
    first = next(iter(model.attention.values()))
    return {
        "layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "heads": model.num_heads,
        "kv_heads": first.num_kv_heads,
        "head_dim": first.head_dim,
        "vocab_size": model.vocab_size,
        "experts": model.experts.count if model.experts else 0,
        "active_experts": model.experts.active if model.experts else 0,
        "expert_size": model.experts.intermediate_size if model.experts else 0,
        "weight_bits": model.weight_bits,
        **later_shape(model),
    }


def later_shape(model: ModelConfig) -> dict[str, int]:
    """What the first release's profiles lack. All of its models had one cache group."""
    work = Arithmetic(model, model.dtype, "bfloat16")
    return {
        "cache_groups": len(model.cache_groups),
        "sliding_layers": sum(layer.window < WHOLE_CONTEXT for layer in model.attention.values()),
        "window": max((window.size for window in work.windows), default=0),
        "kv_bytes": work.kv_bytes,
        "state_bytes": work.state_bytes,
        "multiplied_parameters": model.num_parameters - model.looked_up_parameters,
    }
