"""Each layer's MLP, and its experts."""

import math
from collections.abc import Sequence

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertActivation, ExpertsConfig, SigmoidRouting
from baton.checkpoint.fields import Fields, first_key, get, get_count, get_list, get_optional
from baton.checkpoint.model_config import AttentionConfig, LayerConfig
from baton.checkpoint.registry import GELU, Family
from baton.core.errors import BatonError


def parse_experts(settings: Fields, family: Family, num_layers: int, *, mxfp4: bool) -> ExpertsConfig | None:
    count = get_optional(settings, first_key(settings, "n_routed_experts", "num_experts"), int)
    if not count or settings.get("enable_moe_block") is False:
        return None
    active = get(settings, first_key(settings, "num_experts_per_tok", "top_k_experts"), int)
    if active > count:
        raise BatonError(f"config.json: num_experts_per_tok is {active}, of only {count} experts.")
    # Where a family has the setting, null is false.
    normalize = get(settings, "norm_topk_prob", bool, "norm_topk_prob" not in settings)
    experts = ExpertsConfig(
        count=count,
        active=active,
        width=get(settings, "moe_latent_size", int, settings["hidden_size"]),
        intermediate_size=get(settings, first_key(settings, "moe_intermediate_size", "intermediate_size"), int),
        activation=_activation(settings, family),
        normalize=normalize,
        sigmoid_routing=_sigmoid_routing(settings, count, active, normalize) if family.sigmoid_routing else None,
        layers=_layers_with_experts(settings, family, num_layers),
    )
    if mxfp4 and (experts.width % 32 or experts.intermediate_size % 32):
        raise BatonError("config.json: with MXFP4, hidden_size and intermediate_size must be multiples of 32.")
    return experts if experts.layers or not family.sigmoid_routing else None


def parse_mlp_sizes(
    settings: Fields, family: Family, layers: Sequence[LayerConfig], experts: ExpertsConfig | None, size: int
) -> tuple[int, ...]:
    """Of the MLP that every token passes. `size` is the config's `intermediate_size`."""
    if settings.get("block_auto_adjust_ff_dim"):  # LFM2's, which follows Llama's first code
        multiple = get(settings, "block_multiple_of", int)
        size = int(get(settings, "block_ffn_dim_multiplier", float) * int(2 * size / 3))
        size = multiple * math.ceil(size / multiple)

    def size_of(index: int, layer: LayerConfig) -> int:
        if experts and index in experts.layers and not settings.get("enable_moe_block"):
            key = first_key(settings, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
            return get_count(settings, key) or get_count(settings, "n_shared_experts") * experts.intermediate_size
        if family.mixer == "mamba2" and layer:  # there an MLP is a layer of its own
            return 0
        shares_kv = isinstance(layer, AttentionConfig) and layer.kv_source is not None
        return size * (2 if shares_kv and settings.get("use_double_wide_mlp") else 1)

    return tuple(size_of(*each) for each in enumerate(layers))


def _layers_with_experts(settings: Fields, family: Family, num_layers: int) -> tuple[int, ...]:
    if kinds := get_list(settings, "layer_types" if family.mixer == "mamba2" else "mlp_layer_types", str):
        if len(kinds) != num_layers:
            raise BatonError(f"config.json: mlp_layer_types has {len(kinds)} entries for {num_layers} layers.")
        return tuple(layer for layer, kind in enumerate(kinds) if kind in ("moe", "sparse"))
    first = get_count(settings, first_key(settings, "first_k_dense_replace", "num_dense_layers"))
    step, dense = get(settings, "decoder_sparse_step", int, 1), get_list(settings, "mlp_only_layers", int)
    return tuple(layer for layer in range(first + step - 1, num_layers, step) if layer not in dense)


def _activation(settings: Fields, family: Family) -> ExpertActivation:
    if family.model_type == "gpt_oss":
        return ClampedSwiglu(get(settings, "swiglu_alpha", float, 1.702), get(settings, "swiglu_limit", float, 7.0))
    return "gelu" if family.activations == GELU else "relu2" if "relu2" in family.activations else "silu"


def _sigmoid_routing(settings: Fields, count: int, active: int, normalize: bool) -> SigmoidRouting:
    groups, active_groups = get(settings, "n_group", int, 1), get(settings, "topk_group", int, 1)
    each = count // groups
    if count % groups or active_groups > groups or active > active_groups * each or each < min(2, groups):
        raise BatonError(
            f"config.json: n_group must divide the {count} experts into groups of 2 or more, and the topk_group best "
            f"of these must hold the {active} that a token goes to."
        )
    scale, eps = get(settings, "routed_scaling_factor", float, 1.0), 1e-6 if "use_expert_bias" in settings else 1e-20
    return SigmoidRouting(active, groups, active_groups, normalize, scale, eps)
