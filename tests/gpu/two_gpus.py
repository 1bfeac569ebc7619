"""NCCL. `make gpu-check` adds this file where it finds two GPUs."""

import pytest

from baton.stores import open_store
from tests.support.engines import hand_off, make_engine, make_request, run
from tests.support.tiny import random_tokens


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_gpus_give_transformers_tokens_and_hand_off_to_one(checkpoint, oracle, tmp_path, split):
    store, settings = open_store(tmp_path.as_uri()), {"max_num_seqs": 4, "max_num_batched_tokens": 32}
    parts, whole = make_engine(checkpoint, store, **settings, **{split: 2}), make_engine(checkpoint, store, **settings)
    prompts = [random_tokens(length, seed=length) for length in (1, 17, 70)]
    for prompt, answer in zip(prompts, run(parts, *map(make_request, prompts)), strict=True):
        oracle.check_greedy(prompt, answer)
    for seed, (prefill, decode) in enumerate([(parts, whole), (whole, parts)]):
        prompt = random_tokens(40, seed=100 + seed)
        oracle.check_greedy(prompt, hand_off(prefill, decode, prompt))
        assert decode.stats().prompt_tokens_loaded == 32
