from pathlib import Path

from baton.checkpoint.files import read_json
from baton.checkpoint.parse import parse_model_config
from baton_bench.summary import Targets
from baton_bench.workload import WorkloadConfig, load_workload
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.setup import make_setup
from baton_planner.sim.replay import replay
from baton_planner.sim.traffic import make_traffic

LLAMA_CONFIG = Path(__file__).parents[2] / "benchmarks/llama-3.1-8b.json"
LLAMA = parse_model_config(read_json(LLAMA_CONFIG))
# Written by the first release that had profiles. It must stay readable, and must never be changed.
FROZEN_PROFILE = Path(__file__).with_name("profile-format-1.json")
SMOL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SMOL = parse_model_config(SMOL_CONFIG)


def on_gpu(gpu="h100", network_gbps=200, **tuning):
    return make_setup(LLAMA, HardwareConfig(gpu=gpu, network_gbps=network_gbps), Tuning(**tuning))


def on_cpu(local=False, **tuning):
    return make_setup(SMOL, HardwareConfig(profile=(str(FROZEN_PROFILE),), local=local), Tuning(**tuning))


def made_up(count, prompt, answer, rate=None, spread=0.5, **more):
    lengths = {"random_input_len": prompt, "random_output_len": answer, "random_range_ratio": spread}
    return load_workload(WorkloadConfig(num_prompts=count, request_rate=rate, **lengths, **more), len)


def run(setup, fleet, workload, targets=None, block_size=None, **options):
    return replay(setup, fleet, make_traffic(workload, block_size), targets or Targets(), **options)


def _layer_types(other, period, count):
    return ["full_attention" if index % period == period - 1 else other for index in range(count)]


# The sizes of the published Gemma 4 31B and Qwen3.5-27B.
GEMMA_CONFIG = {
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262144,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "layer_types": _layer_types("sliding_attention", 6, 60),
}
QWEN_CONFIG = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "layer_types": _layer_types("linear_attention", 4, 64),
}
