"""Gives a tiny checkpoint random integer or FP4 weights, with the tensors and configs that each format has."""

import json
import shutil
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from threading import Barrier

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.core.parallel import Split
from baton.engine.inputs import StepLimits
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Runner
from baton.engine.sequence import BlockTable, Chunk, Sequence
from baton.kernels.cpu import CpuOps
from baton.kernels.device import Device
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8, QuantizedWeight
from baton.layers.parallel import ALONE, Collectives
from baton.models.loader import load_model
from tests.support.engines import make_request
from tests.support.fp8 import PROJECTIONS
from tests.support.logits import TOKENS
from tests.support.tiny import edit_json

# What every format is checked with.
ALL_OPS = {"reference": ReferenceOps, "cpu": partial(CpuOps, 2)}
# Two ranks get whole groups of 32.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 192}
# Of two chunks of `TOKENS` and a step of decode.
ENDS = 40, 57, 58
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_codes(kind, rows, columns, group, *, zeros=False, row_scales=False, dtype=torch.float16):
    top, grid = 256 if kind == "int8" else 16, (rows, columns // group)
    return QuantizedWeight(
        kind,
        torch.randint(256, (rows, columns if kind == "int8" else columns // 2), dtype=torch.uint8),
        (torch.randn(grid) * 2 / top / columns**0.5).to(dtype),
        group,
        torch.randint(top, grid, dtype=torch.uint8) if zeros else None,
        0.5 + torch.rand(rows) if row_scales else None,
    )


def _words(codes, bits, order=None):
    """The last dimension's codes in int32, from the lowest bits up."""
    each = 32 // bits
    codes = functional.pad(codes, (0, -codes.shape[1] % each)).reshape(len(codes), -1, each)
    return (codes[..., order or slice(None)] << bits * torch.arange(each)).sum(-1).int()


@dataclass(frozen=True)
class Integers:
    """Called with a shape, it gives a module's tensors and the matrix that they stand for."""

    layout: str
    bits: int = 4
    group: int = 32
    symmetric: bool = True
    actorder: bool = False

    def __call__(self, rows, columns):
        group, top = self.group or columns, 2**self.bits
        grid = rows, columns // group
        codes, scales = torch.randint(top, (rows, columns)), ((0.5 + torch.rand(grid)) * 0.4 / top).half()
        zeros = torch.full(grid, top // 2) if self.symmetric else torch.randint(top, grid)
        g_idx = torch.arange(columns) // group
        if self.actorder:  # matrices with the same inputs have the same order
            g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
        return self._tensors(codes, scales, zeros, g_idx.int()), (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]

    def _tensors(self, codes, scales, zeros, g_idx):
        bits = self.bits
        if self.layout == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}
        if self.layout.startswith("gptq"):
            qzeros = _words(zeros.T - (self.layout == "gptq") * 1, bits)
            return {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
        if self.layout == "int-quantized":
            tensors = {"weight": (codes - 2 ** (bits - 1)).char(), "input_scale": torch.ones(1)}
            zero_point = (zeros - 2 ** (bits - 1)).char()
        else:
            tensors = {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(codes.shape)}
            zero_point = _words(zeros.T, bits).T
        tensors |= {} if self.symmetric else {"weight_zero_point": zero_point}
        return tensors | {"weight_scale": scales} | ({"weight_g_idx": g_idx} if self.actorder else {})


@dataclass(frozen=True)
class Fp4:
    layout: str

    def __call__(self, rows, columns):
        codes = torch.randint(16, (rows, columns))
        packed, numbers = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), _E2M1[codes]
        if self.layout == "mxfp4":
            powers = torch.randint(-6, -3, (rows, columns // 32))
            wide = numbers * (2.0**powers).repeat_interleave(32, 1)
            return {"weight_packed": packed, "weight_scale": (powers + 127).byte()}, wide
        scales, whole = (100 + 300 * torch.rand(rows, columns // 16)).to(FP8), (1 + torch.rand(())) / 8000
        wide = numbers * scales.float().repeat_interleave(16, 1) * whole
        if self.layout == "modelopt":
            return {"weight": packed, "weight_scale": scales, "weight_scale_2": whole}, wide
        return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": 1 / whole[None]}, wide


def _fp8(rows, columns):
    values, scale = (80 * torch.randn(rows, columns)).clamp(-448, 448).to(FP8), (1 + torch.rand(())) / 600
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def group(layout, targets=("Linear",), **weights):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    return {"format": layout, "targets": list(targets), "weights": usual | weights}


def compressed(*groups):
    layout = groups[0]["format"] if len(groups) == 1 else "mixed-precision"
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": named, "ignore": []}


PACK, _CHANNEL = "pack-quantized", {"strategy": "channel", "group_size": None, "num_bits": 8}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False, "lm_head": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "packing_format": "auto_round"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": []}
_LAYERS = {f"model.layers.{n}.self_attn": {"quant_algo": "FP8"} for n in range(2)}
_LAYERS |= {f"model.layers.{n}.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for n in range(2)}
# A config, and a writer for the matrices whose names have each word. The first word that a name has decides.
FORMATS = {
    "w4a16": (compressed(group(PACK)), {"": Integers(PACK)}),
    "w4a16-asymmetric": (compressed(group(PACK, symmetric=False)), {"": Integers(PACK, symmetric=False)}),
    "w4a16-actorder": (compressed(group(PACK, actorder="group")), {"": Integers(PACK, actorder=True)}),
    "w8a16-channel": (compressed(group(PACK, **_CHANNEL, symmetric=False)), {"": Integers(PACK, 8, 0, False)}),
    "w8a8": (compressed(group("int-quantized", **_CHANNEL)), {"": Integers("int-quantized", 8, 0)}),
    "w4a8": (compressed(group("int-quantized", symmetric=False)), {"": Integers("int-quantized", symmetric=False)}),
    "nvfp4": (compressed(group("nvfp4-pack-quantized", type="float", group_size=16)), {"": Fp4("nvfp4")}),
    "mxfp4": (compressed(group("mxfp4-pack-quantized", type="float")), {"": Fp4("mxfp4")}),
    "compressed-mixed": (
        compressed(
            group(PACK),
            group(PACK, ["re:.*down_proj"], symmetric=False),
            group("float-quantized", ["re:.*self_attn"], type="float", num_bits=8, strategy="tensor"),
        ),
        {"self_attn": _fp8, "down_proj": Integers(PACK, symmetric=False), "": Integers(PACK)},
    ),
    "awq": (AWQ, {"": Integers("awq", symmetric=False)}),
    "gptq": (GPTQ, {"": Integers("gptq")}),
    "gptq-desc-act": (GPTQ | {"sym": False, "desc_act": True}, {"": Integers("gptq", 4, 32, False, True)}),
    "gptq-v2-8-bits": (
        GPTQ | {"checkpoint_format": "gptq_v2", "bits": 8, "group_size": -1, "sym": False},
        {"": Integers("gptq_v2", 8, 0, False)},
    ),
    "gptq-dynamic": (
        GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 16, "sym": False}}},
        {"attn": None, "down_proj": Integers("gptq", 8, 16, False), "": Integers("gptq")},
    ),
    "auto-round": (AUTO_ROUND, {"": Integers("gptq_v2", symmetric=False)}),
    "modelopt-nvfp4": (NVFP4, {"": Fp4("modelopt")}),
    "modelopt-mixed": (
        NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": _LAYERS},
        {"self_attn": _fp8, "mlp": Fp4("modelopt"), "": None},
    ),
}


def quantize(source, folder, name):
    """Copies a tiny checkpoint, in this format. Returns a folder beside it with the same weights dequantized."""
    (settings, writers), tensors = FORMATS[name], load_file(source / "model.safetensors")
    wide, wide_folder = dict(tensors), shutil.copytree(source, folder.with_name(f"{folder.name}-wide"))
    torch.manual_seed(0)
    for key in [key for key in tensors if key.endswith((*PROJECTIONS, "lm_head.weight"))]:
        if write := next(writer for word, writer in writers.items() if word in key):
            own, wide[key] = write(*tensors.pop(key).shape)
            tensors |= {key.removesuffix("weight") + part: each.contiguous() for part, each in own.items()}
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors")
    save_file(wide, wide_folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return wide_folder


def declare_beside_config(folder, **quantization):
    """As ModelOpt's first exports do."""
    edit_json(folder / "config.json", quantization_config=...)
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": quantization}))


def load(folder, ops, collectives=ALONE, quantization=None, **options):
    checkpoint = open_checkpoint(ModelChoice(str(folder), quantization=quantization), weights=False)
    return load_model(checkpoint, ops, collectives, **options)


def last_logits(model):
    """Of the whole vocabulary, after each of `ENDS`. The model may be one rank of several."""
    groups, device = model.config.rank_groups(model.split), Device()
    cache = KVCache(model.ops, device, groups, [4] * len(groups), "float32")
    runner = Runner(model, model.ops, device, cache, StepLimits(64, 1, 64), model.config.vocab_size)
    sequence = Sequence(make_request(TOKENS), TOKENS, tables=[BlockTable(array("i", range(4))) for _ in groups])
    spans = pairwise((0, *ENDS))
    return torch.cat([runner.forward([Chunk(sequence, *span, samples=True)]).logits().clone() for span in spans])


class _RankInThread(Collectives):
    def __init__(self, rank, barrier, shared):
        self.split, self._barrier, self._shared = Split(barrier.parties, rank=rank), barrier, shared

    def all_gather(self, x):
        self._shared[self.split.rank] = x.clone()
        self._barrier.wait()
        pieces = list(self._shared)
        self._barrier.wait()
        return pieces

    def all_reduce(self, x):
        x.copy_(sum(self.all_gather(x)))


def logits_of_two_ranks(folder, **options):
    barrier, shared = Barrier(2, timeout=60), [None, None]
    models = [load(folder, ReferenceOps(), _RankInThread(rank, barrier, shared), **options) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(last_logits, models)
    return first


def resident_bytes(model):
    """Of the arrays that its layers hold, without the tables for rope."""
    rotaries = [*model._whole._rotaries.values()]
    seen, storages, waiting = {id(each) for each in (model._whole, model.ops, *rotaries)}, {}, [model]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif isinstance(each, np.ndarray) and isinstance(each.base, np.ndarray | torch.Tensor):
            waiting.append(each.base)
        elif isinstance(each, np.ndarray):
            storages[each.ctypes.data] = each.nbytes
        elif isinstance(each, dict | list | tuple):
            waiting += each.values() if isinstance(each, dict) else each
        elif cells := getattr(each, "__closure__", None):
            waiting += [cell.cell_contents for cell in cells]
        elif type(each).__module__.startswith("baton"):
            waiting += getattr(each, "__dict__", {}).values()
    return sum(storages.values())
