"""Turns a tiny checkpoint into FP8, with the tensor names, shapes and configs that published ones have."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from baton.kernels.weight import FP8
from tests.support.tiny import edit_json

# Smaller than the usual 128 by 128, so that a tiny matrix has several blocks and part-filled ones at both edges.
BLOCK = [16, 32]
PROJECTIONS = ("_proj.weight", "_qkv.weight", "_qkvz.weight", "_z.weight", "_mqa.weight", ".wq_b.weight", ".wk.weight")
PROJECTIONS += (".w1.weight", ".w2.weight", ".w3.weight")


def _compressed_tensors(layout, strategy, **more):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False} | more
    group = {"targets": ["Linear"], "weights": weights, "input_activations": {"num_bits": 8, "type": "float"}}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return settings | {"format": layout, "config_groups": {"group_0": group}, "kv_cache_scheme": None}


LAYOUTS = {
    "block": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "compressed-tensor": _compressed_tensors("naive-quantized", "tensor"),
    "compressed-channel": _compressed_tensors("float-quantized", "channel", block_structure=None),
    "compressed-block": _compressed_tensors("float-quantized", "block", block_structure=BLOCK),
}


def quantize(folder, layout, chosen=lambda name: name.endswith(PROJECTIONS)):
    """In place. Returns a folder beside it with the same weights dequantized, for Transformers."""
    wide_folder = shutil.copytree(folder, folder.with_name(folder.name + "-wide"))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    wide = dict(tensors)
    for name in filter(chosen, list(tensors)):
        weight, kind = tensors[name].float(), layout.rpartition("-")[2]
        height, width = {"block": BLOCK, "channel": (1, weight.shape[1]), "tensor": weight.shape}[kind]
        peaks = [[block.abs().max() for block in rows.split(width, 1)] for rows in weight.split(height)]
        scales = (torch.tensor(peaks) / 440).to(torch.bfloat16 if "compressed" in layout else torch.float32)
        spread = torch.kron(scales.float(), torch.ones(height, width))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(FP8)
        wide[name] = tensors[name].float() * spread
        if kind == "tensor":
            scales = scales.view([1] if "compressed" in layout else [])
            tensors[name.replace(".weight", ".input_scale")] = torch.ones_like(scales)
        tensors[name + ("_scale_inv" if layout == "block" else "_scale")] = scales
    save_file(tensors, folder / "model.safetensors")
    save_file(wide, wide_folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=LAYOUTS[layout])
    return wide_folder
