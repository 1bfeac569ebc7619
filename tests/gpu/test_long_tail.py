"""Transformers' own model code over the Triton kernels."""

import pytest
import torch

from baton.kernels.cuda import TritonOps
from tests.support.engines import make_engine, make_request, run
from tests.support.long_tail import check_long_tail, open_long_tail, save_long_tail_model
from tests.support.oracle import Oracle
from tests.support.tiny import random_tokens

pytestmark = pytest.mark.full


@pytest.mark.parametrize("model_type", ["gemma2", "mimo_v2_flash"])
def test_logits_equal_transformers(gpu, tmp_path, model_type):
    check_long_tail(save_long_tail_model(tmp_path, model_type), TritonOps(gpu, torch.float32), device=gpu)


def test_an_engine_passes_its_checks_and_captures_no_graph(gpu, tmp_path):
    folder, prompt = save_long_tail_model(tmp_path, "olmoe", num_hidden_layers=1), random_tokens(5, seed=0)
    engine = make_engine(open_long_tail(folder), on=gpu, max_num_seqs=1, max_num_batched_tokens=len(prompt))
    assert engine.failed_kernels == []
    assert not engine._executor.runner._graphs.padding(1, 1)
    Oracle(folder).check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=3)))
