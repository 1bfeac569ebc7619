"""The trained tiny model and its heads."""

import json

import torch
from safetensors.torch import save_file

from baton import SamplingParams
from scripts.train_heads import TEXT

METHODS = ["ngram", "draft_model", "eagle", "eagle3", "medusa"]
HEADS = METHODS[2:]
# Two of them end on a block's edge.
PROMPTS = [
    (TEXT * 2)[start : start + length] for start, length in zip(range(0, 200, 25), [16, 17, 20, 32] * 2, strict=True)
]


def speculating(folder, method, **more):
    """With a fixed length, since on a model this small no draft would pay. It drafts for itself."""
    model = {} if method == "ngram" else {"model": str(folder / method.replace("draft_model", "target"))}
    return {"method": method, "num_speculative_tokens": 3, "adaptive": False} | model | more


def answers(llm, prompts=PROMPTS, **params):
    results = llm.generate(prompts, SamplingParams(**{"max_tokens": 24} | params), use_tqdm=False)
    return [output for result in results for output in result.outputs]


def save_random_head(folder, method, model, dtype=torch.float32, heads=5):
    """For a model of this shape. Its drafts all miss."""
    hidden, inner, vocab = model.hidden_size, model.intermediate_size, model.vocab_size
    head_dim, kv_heads = model.layers[0].head_dim, model.layers[0].num_kv_heads
    queries, keys, inputs = model.num_heads * head_dim, kv_heads * head_dim, hidden
    config = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 1}
    config |= {"num_attention_heads": model.num_heads, "num_key_value_heads": kv_heads}
    config |= {"head_dim": head_dim, "eagle_aux_hidden_state_layer_ids": [0, 1, model.num_layers - 1]}
    shapes = {"fc": (hidden, 2 * hidden)}
    if method == "eagle3":
        shapes, inputs = {"fc": (hidden, 3 * hidden), "lm_head": (vocab, hidden), "norm": (hidden,)}, 2 * hidden
    layer = {
        "self_attn.q_proj": (queries, inputs),
        "self_attn.o_proj": (hidden, queries),
        "mlp.down_proj": (hidden, inner),
    }
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, inputs))
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, hidden))
    layer |= dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (hidden,))
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    if method == "medusa":
        shapes = {
            f"{i}.{name}": (rows, hidden) for i in range(heads) for name, rows in [("0.linear", hidden), (1, vocab)]
        }
    generator = torch.Generator().manual_seed(0)
    weights = {f"{name}.weight": torch.randn(shape, generator=generator) / 20 for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file({name: weight.to(dtype) for name, weight in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
