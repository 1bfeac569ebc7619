"""The most memory that loading holds, against a limit of 1.3 times the weights plus one shard. For Linux.

python -m benchmarks.loading
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from baton.checkpoint.files import open_checkpoint
from baton.core.host.machine import usable_cores
from baton.kernels.backends import create_cpu_ops
from baton.models.loader import load_model
from tests.support.fp8 import quantize

MIB = 2**20
SIZES = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16}
SIZES |= {"num_experts": 32, "moe_intermediate_size": 256}


def measure(model: str) -> str:
    checkpoint, ops = open_checkpoint(model, weights=True), create_cpu_ops(usable_cores())
    sizes = [path.stat().st_size / MIB for path in checkpoint.weight_files]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = _status("VmRSS"), time.perf_counter()
    loaded = load_model(checkpoint, ops)
    seconds, peak, after = time.perf_counter() - started, _status("VmHWM") - before, _status("VmRSS") - before
    weights = checkpoint.config.weight_bytes(checkpoint.config.dtype) / MIB
    return (
        f"{len(loaded.layers)} layers, {weights:.0f} MiB from {len(sizes)} shards in {seconds:.1f} s; peak {peak:.0f} "
        f"MiB ({peak / weights:.2f}x), limit {1.3 * weights + max(sizes):.0f}, kept {after:.0f}"
    )


def _status(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    with TemporaryDirectory() as scratch:
        sharded, narrow = Path(scratch, "sharded"), Path(scratch, "fp8")
        with torch.device("meta"):
            model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES)).bfloat16()
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.data.fill_(1)
        model.save_pretrained(sharded, max_shard_size="100MB")
        model.save_pretrained(narrow)
        quantize(narrow, "compressed-tensor")
        models = {name: name for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct")}
        for name, source in (models | {"experts, bfloat16": sharded, "experts, FP8": narrow}).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(f"{name}: {fresh.submit(measure, str(source)).result()}", flush=True)


if __name__ == "__main__":
    main()
