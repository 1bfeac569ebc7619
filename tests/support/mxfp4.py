"""Gives a tiny gpt-oss random MXFP4 experts, with the tensor names and shapes of the published ones."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.tiny import edit_json

MXFP4_SIZES = {"hidden_size": 64, "intermediate_size": 96}


def to_mxfp4(folder):
    """In place. Returns a folder beside it with the same weights, as Transformers dequantizes them."""
    wide_folder = shutil.copytree(folder, folder.with_name(folder.name + "-wide"))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    wide, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = experts, outputs, inputs // 32
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8, generator=generator)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 124, grid, dtype=torch.uint8, generator=generator)
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    save_file(tensors, folder / "model.safetensors")
    save_file(wide, wide_folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return wide_folder
