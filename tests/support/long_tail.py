"""A tiny random checkpoint of any architecture of the long tail, and its logits beside Transformers'."""

import dataclasses
from array import array

import torch
import transformers

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.parse.long_tail_models import LONG_TAIL, MULTIMODAL_MODELS
from baton.config.engine import ModelChoice
from baton.engine.inputs import StepLimits
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Runner
from baton.engine.sequence import BlockTable, Chunk, Sequence
from baton.kernels.device import Device
from baton.models.loader import load_model
from tests.support.engines import make_request, read_blocks
from tests.support.tiny import BOS, EOS, VOCAB_SIZE, _tokenizer, random_tokens

# A config gets each of these that it has a field for.
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 40, "max_position_embeddings": 256}
_SIZES |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": BOS, "initializer_range": 0.2}
_SIZES |= {"sliding_window": 13, "use_sliding_window": True, "rotary_dim": 8, "n_inner": 40, "ffn_dim": 40}
_SIZES |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_SIZES |= dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"], 6)
_SIZES |= {"num_experts_per_tok": 2, "moe_topk": 2, "moe_intermediate_size": 24, "n_group": 2, "topk_group": 1}
_SIZES |= dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"], 20)
_SIZES |= {"first_k_dense_replace": 1, "n_shared_experts": 1, "mlp_layer_types": ["dense", "sparse", "sparse"]}
_SIZES |= {"kv_lora_rank": 12, "q_lora_rank": 20, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12}
_SIZES |= {"attention_bias": True, "final_logit_softcapping": 4.0, "attn_logit_softcapping": 2.0}
_SIZES |= {"query_pre_attn_scalar": 20, "logits_scaling": 2.0, "attention_multiplier": 0.2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
_TOWER |= {"num_heads": 2, "embed_dim": 16, "head_dim": 8, "out_hidden_size": 64, "num_key_value_heads": 2}
_ADAPTER = dict.fromkeys(["alignment_intermediate_size", "projector_hidden_size", "out_hidden_size"], 16)


def _rope(**fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | fields}


_MROPE = _rope(mrope_section=[2, 3, 3])
# Its queries grow with the position, which must be the sequence's and not the step's.
_SCALED_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
_SCALED_YARN |= {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
_OWN = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 24, "moe_num_experts": 6, "moe_top_k": 2},
    },
    "ergo": {"first_dense_intermediate_size": 40},
    "ernie4_5_vl_moe_text": _rope(mrope_section=[3, 3, 2]) | {"moe_intermediate_size": [24, 8]},
    "glm4v_text": _MROPE,
    "glm4v_moe_text": _rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5),
    "granitemoehybrid": {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    "hunyuan_v1_moe": _rope(rope_type="dynamic", alpha=1000.0, factor=1.0),
    "jetmoe": {"num_attention_heads": ...},
    "laguna": {"num_attention_heads_per_layer": [6, 4, 6]},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 1},
    "ministral3": _rope(**_SCALED_YARN),
    "mistral4": _rope(**_SCALED_YARN),
    "modernbert-decoder": {"local_attention": 26, "cls_token_id": BOS, "sep_token_id": EOS},
    "opt": {"word_embed_proj_dim": 64, "init_std": 0.2},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen3_vl_moe_text": _MROPE,
    "qwen3_vl_text": _MROPE,
    "youtu": {"pad_token_id": None},  # or Transformers zeroes that row of the head as it loads
    "step3p5": {"num_sliding_attention_heads": 6, "swiglu_limits": [0, 0, 1.0], "swiglu_limits_shared": [0, 1.0, 0]},
}


def _fields(config_class, sizes):
    names = {field.name for field in dataclasses.fields(config_class)}
    renamed = {config_class.attribute_map.get(name, name): size for name, size in sizes.items()} | sizes
    return {name: size for name, size in renamed.items() if name in names}


def _text_fields(model_type, overrides):
    fields = _fields(transformers.CONFIG_MAPPING[model_type], _SIZES)
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 4, "head_dim": ...}
    fields |= _OWN.get(model_type, {}) | overrides
    return {name: value for name, value in fields.items() if value is not ...}


def save_long_tail_model(folder, model_type, text_type=None, *, dtype=torch.float32, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    if model_type in MULTIMODAL_MODELS:
        usual = config_class()
        text_type, tower = text_type or usual.text_config.model_type, usual.vision_config
        fields = _fields(config_class, _ADAPTER) | {
            "text_config": {"model_type": text_type} | _text_fields(text_type, overrides),
            "vision_config": {"model_type": tower.model_type} | _fields(type(tower), _TOWER),
        }
    else:
        fields = _text_fields(model_type, overrides)
    torch.manual_seed(0)
    model = getattr(transformers, LONG_TAIL[model_type])(config_class(**fields))
    with torch.no_grad():
        for tensor in {each.data_ptr(): each for each in model.state_dict().values()}.values():
            if tensor.ndim > 1:  # some routers start as zeros, and some matrices too small to show a mistake
                tensor.normal_(std=0.15)
            elif tensor.ndim == 1:  # norms start as ones and biases as zeros
                tensor += 0.2 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def open_long_tail(folder, **overrides):
    return open_checkpoint(ModelChoice(str(folder), hf_overrides=overrides, model_impl="transformers"), weights=True)


def load_reference(folder):
    """With eager attention, since the others leave out soft caps and sinks."""
    model_class = getattr(transformers, open_long_tail(folder).config.architecture)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class.from_pretrained(folder, dtype=torch.float32, **options).eval()


TOKENS = [random_tokens(58, seed) for seed in (1, 2)]
# Each leg has a pool, each sequence's blocks in it, and steps of a span for each sequence. The second leg has the
# first's three whole blocks of each sequence in other places.
_LEGS = [
    ([[5, 2, 7, 0], [1, 6, 3, 4]], [[(0, 1), (0, 30)], [(1, 20), (30, 31)], [(20, 22), (31, 48)], [(22, 48)]]),
    ([[3, 6, 1, 4], [7, 0, 5, 2]], [[(48, 56), (48, 49)], [(56, 57), (49, 50)], [(57, 58)]]),
]


def paged_logits(checkpoint, ops, device=None, *, dummy=False):
    """Through packed steps, chunked prefill, a handoff and decode."""
    model, device = load_model(checkpoint, ops, dummy=dummy), device or Device()
    groups, logits, handed = model.config.cache_groups, [], []
    for tables, steps in _LEGS:
        cache, whole = KVCache(ops, device, groups, [8] * len(groups), "float32"), tables[0][:3] + tables[1][:3]
        for tensors, contents in zip(cache.groups, handed, strict=False):
            tensors.write(whole, contents)
        runner = Runner(model, ops, device, cache, StepLimits(tokens=64, sequences=2, max_len=64), VOCAB_SIZE)
        sequences = [
            Sequence(make_request(tokens), tokens, tables=[BlockTable(array("i", table)) for _ in groups])
            for tokens, table in zip(TOKENS, tables, strict=True)
        ]
        for spans in steps:
            chunks = [Chunk(sequence, *span, samples=True) for sequence, span in zip(sequences, spans, strict=False)]
            logits.append(runner.forward(chunks).logits().cpu())
        handed = [read_blocks(tensors, whole) for tensors in cache.groups]
    return torch.cat(logits)


@torch.no_grad()
def whole_logits(folder):
    logits = load_reference(folder)(input_ids=torch.tensor(TOKENS)).logits
    return torch.stack(
        [logits[n, end - 1] for _, steps in _LEGS for spans in steps for n, (_, end) in enumerate(spans)]
    )


def check_long_tail(folder, *all_ops, device=None, oracle_folder=None):
    expected = whole_logits(oracle_folder or folder)
    for ops in all_ops:
        torch.testing.assert_close(paged_logits(open_long_tail(folder), ops, device), expected, atol=1e-4, rtol=0)
