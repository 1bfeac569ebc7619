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
