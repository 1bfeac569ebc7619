"""Quantizes a model with the formats' own tools. It runs in their environment, and imports nothing of Baton's.

    python tools_recipes.py MODEL TOKENS FOLDER RECIPE...

Beside each checkpoint it saves Transformers' logits for the tokens, from the weights as that tool dequantizes them.
The tools get their scales in float32, since they round the result to the type of the scales.
"""

import gc
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "The runner passes the baton to the next runner, and the others wait by the gate."
ATTENTION, MLP = "re:.*self_attn.*_proj", "re:.*mlp.*_proj"


def llmcompressor(model, tokenizer, folder, *, groups):
    """`groups` has a preset's name for each target, and any changes to its weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme
    from compressed_tensors.utils import is_match
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {}
    for target, (preset, changes) in groups.items():
        scheme = preset_name_to_scheme(preset, [target])
        schemes[f"group_{len(schemes)}"] = scheme.model_copy(
            update={"weights": scheme.weights.model_copy(update=changes)}
        )
    data = {}
    if any(preset == "NVFP4" for preset, _ in groups.values()):  # its activations have a scale to calibrate
        data = {
            "dataset": Dataset.from_dict(dict(tokenizer([TEXT]))),
            "num_calibration_samples": 1,
            "pipeline": "basic",
        }
    oneshot(model, processor=tokenizer, recipe=QuantizationModifier(config_groups=schemes, ignore=["lm_head"]), **data)
    model.save_pretrained(folder, save_compressed=True)
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    schemes = [QuantizationScheme.model_validate(each) for each in written["config_groups"].values()]

    def dequantized(name, module, own):
        scheme = next(each for each in schemes if is_match(name, module, each.targets))
        if scheme.format in ("nvfp4-pack-quantized", "mxfp4-pack-quantized"):  # their decompress rounds to bfloat16
            values = unpack_fp4_from_uint8(own["weight_packed"], *module.weight.shape, dtype=torch.float32)
            scales = own["weight_scale"] if "nv" in scheme.format else decompress_mx_scale(own["weight_scale"])
            return dequantize(values, scales.float(), args=scheme.weights, global_scale=own.get("weight_global_scale"))
        own |= {"weight_scale": own["weight_scale"].float()}
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)["weight"]

    return dequantized


def auto_round(model, tokenizer, folder, *, export, bits, group_size, sym):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    gc.freeze()  # it collects after every layer, which would take most of the time
    options = {"bits": bits, "group_size": group_size, "sym": sym, "iters": 0, "disable_opt_rtn": True}
    AutoRound(model, tokenizer, device_map="cpu", **options).quantize_and_save(str(folder / "out"), format=export)
    for path in next(folder.rglob("config.json")).parent.iterdir():
        path.rename(folder / path.name)
    shutil.rmtree(folder / "out")
    kernel = qlinear_torch if "gptqmodel" in export else qlinear_torch_zp

    def dequantized(_name, module, own):
        if "awq" in export:
            return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), bits, group_size).T
        layer = kernel.QuantLinear(bits, group_size, module.in_features, module.out_features, bias=False)
        layer.qweight, layer.qzeros, layer.scales = own["qweight"], own["qzeros"], own["scales"].float()
        return layer(torch.eye(module.in_features)).T

    return dequantized


def modelopt(model, tokenizer, folder, *, preset, attention=None):
    """`attention` is another preset, for those projections."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    rules = list(getattr(mtq, preset)["quant_cfg"])
    for rule in getattr(mtq, attention)["quant_cfg"] if attention else ():
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            rules.append(rule | {"quantizer_name": f"*self_attn{rule['quantizer_name']}"})
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(**tokenizer(TEXT, return_tensors="pt")))
    export_hf_checkpoint(model, export_dir=folder)

    def dequantized(_name, module, own):
        if "weight_scale_2" not in own:
            return from_quantized_weight(own["weight"], own["weight_scale"], "fp8", torch.float32)
        packed = NVFP4QTensor(module.weight.shape, torch.float32, own["weight"])
        return packed.dequantize(scale=own["weight_scale"], double_scale=own["weight_scale_2"], block_sizes={-1: 16})

    return dequantized


RECIPES = {
    "llmcompressor-w4a16": partial(llmcompressor, groups={"Linear": ("W4A16", {"group_size": 32})}),
    "llmcompressor-w4a16-asym": partial(llmcompressor, groups={"Linear": ("W4A16_ASYM", {"group_size": 64})}),
    "llmcompressor-w8a16": partial(llmcompressor, groups={"Linear": ("W8A16", {"group_size": 64})}),
    "llmcompressor-w8a8": partial(llmcompressor, groups={"Linear": ("W8A8", {})}),
    "llmcompressor-nvfp4": partial(llmcompressor, groups={"Linear": ("NVFP4", {})}),
    "llmcompressor-mxfp4": partial(llmcompressor, groups={"Linear": ("MXFP4A16", {})}),
    "llmcompressor-mixed": partial(
        llmcompressor, groups={ATTENTION: ("FP8_DYNAMIC", {}), MLP: ("W4A16", {"group_size": 64})}
    ),
    "autoround-gptq4": partial(auto_round, export="auto_gptq", bits=4, group_size=32, sym=True),
    "autoround-gptq4-asym": partial(auto_round, export="auto_gptq", bits=4, group_size=64, sym=False),
    "autoround-gptq8": partial(auto_round, export="auto_gptq", bits=8, group_size=64, sym=True),
    "autoround-awq": partial(auto_round, export="auto_awq", bits=4, group_size=64, sym=False),
    "autoround-own": partial(auto_round, export="auto_round", bits=4, group_size=64, sym=True),
    "autoround-own-v2": partial(auto_round, export="auto_round:gptqmodel", bits=4, group_size=32, sym=False),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-mixed": partial(modelopt, preset="W4A16_NVFP4_CFG", attention="FP8_DEFAULT_CFG"),
}


@torch.no_grad()
def write(source, tokens, folder, recipe):
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer = AutoTokenizer.from_pretrained(source)
    dequantized = recipe(AutoModelForCausalLM.from_pretrained(source), tokenizer, folder)
    tokenizer.save_pretrained(folder)
    stored = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, module in model.named_modules():
        own = {key.removeprefix(f"{name}."): each for key, each in stored.items() if key.rpartition(".")[0] == name}
        if own:
            module.weight.copy_(own["weight"] if len(own) == 1 else dequantized(name, module, own))
    save_file({"logits": model(torch.tensor([tokens])).logits[0]}, folder / "logits")


if __name__ == "__main__":
    for each in sys.argv[4:]:
        write(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3], each), RECIPES[each])
