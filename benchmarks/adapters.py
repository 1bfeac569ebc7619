"""Decode speed of eight streams: with no LoRA, with LoRA on but unused, and with an adapter of its own for each.

python -m benchmarks.adapters [MODEL] [--rank 8]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from baton import LLM, LoRARequest, SamplingParams

STREAMS = 8


def save_adapter(folder: Path, shapes: dict[str, tuple[int, int]], rank: int) -> Path:
    """Random, on every projection."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"{name}.lora_A.weight"] = torch.randn(rank, inputs) / inputs
        tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def tokens_a_second(llm: LLM, adapters: list[LoRARequest] | None, tokens: int) -> float:
    prompts = [torch.randint(100, 1000, (32,)).tolist() for _ in range(STREAMS)]
    params, start = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), time.perf_counter()
    llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    return STREAMS * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rank", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    base, adapted = LLM(args.model), LLM(args.model, enable_lora=True, max_lora_rank=max(args.rank), max_cpu_loras=64)
    with tempfile.TemporaryDirectory() as root:
        cases = {"no --enable-lora": (base, None), "no adapter": (adapted, None)}
        for rank in args.rank:
            shapes, names = adapted._engine.adapters._shapes, [f"{rank}-{index}" for index in range(STREAMS)]
            adapters = [LoRARequest(name, 0, save_adapter(Path(root, name), shapes, rank)) for name in names]
            cases[f"{STREAMS} adapters of rank {rank}"] = adapted, adapters
        rates = {name: [] for name in cases}
        for _ in range(args.rounds):
            for name, case in cases.items():
                tokens_a_second(*case, 1)  # it puts the adapters on the device
                rates[name].append(tokens_a_second(*case, args.tokens))
    for name, each in rates.items():
        share = statistics.median(rate / first for rate, first in zip(each, rates["no --enable-lora"], strict=True))
        print(f"{name:24} {statistics.median(each):6.0f} tokens/s  {share:.0%}")


if __name__ == "__main__":
    main()
