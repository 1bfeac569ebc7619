"""Decoding one stream with 4 of 32 experts active, beside a dense model of the active size, on the CPU.

python -m benchmarks.experts
"""

import itertools
import random
import statistics
import time

from baton.config.engine import EngineConfig
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.engine import Engine
from benchmarks.shapes import start_dummy

# A small vocabulary, so that the head does not hide the layers.
DENSE = {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16", "vocab_size": 4096, "hidden_size": 1024}
DENSE |= {"num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 2048}
MOE = DENSE | {"architectures": ["Qwen3MoeForCausalLM"], "head_dim": 128, "norm_topk_prob": True}
MOE |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MODELS = {"dense": DENSE, "experts": MOE, "dense, FP8": DENSE | FP8, "experts, FP8": MOE | FP8}
ROUNDS, PROMPT, STEPS = 9, 32, 64
_ids = itertools.count()


def tokens_per_second(engine: Engine) -> float:
    """Sampled, so that the tokens and with them the experts keep changing."""
    prompt = random.choices(range(4096), k=PROMPT)
    params = SamplingParams(max_tokens=STEPS + 1, ignore_eos=True, seed=random.randrange(2**32))
    engine.add(Request(id=next(_ids), token_ids=prompt, prompt_len=PROMPT, params=params))
    engine.step()
    started = time.perf_counter()
    while engine.has_requests:
        engine.step()
    return STEPS / (time.perf_counter() - started)


def main() -> None:
    config = EngineConfig(device="cpu", load_format="dummy", max_model_len=256, num_gpu_blocks_override=16)
    engines = [start_dummy(raw, config) for raw in MODELS.values()]
    rounds = [[tokens_per_second(engine) for engine in engines] for _ in range(ROUNDS)]
    for index, name in enumerate(MODELS):
        rate, ratios = statistics.median(each[index] for each in rounds), [each[index] / each[0] for each in rounds]
        share = f"{statistics.median(ratios):.0%} of dense ({min(ratios):.0%} to {max(ratios):.0%})"
        print(f"{name}: {rate:.0f} tokens/s, {share}")


if __name__ == "__main__":
    main()
