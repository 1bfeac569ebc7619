"""The reference gated delta net against Transformers', the CPU's mixers against theirs, and the pool of states."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.cpu.recurrent import CpuDeltaNet, CpuMamba2, CpuShortConv
from baton.kernels.cpu.target import IS_X86
from baton.kernels.interface import Batch, BlockTables, LayerCache
from baton.kernels.recurrent import DeltaNetWeights, StatePool
from baton.kernels.reference.recurrent import ReferenceDeltaNet
from tests.support.delta_net import (
    DRAFT_STEPS,
    LAYER,
    STEPS,
    check_delta_net,
    describe,
    mamba2_inputs,
    mamba2_weights,
    random_inputs,
    random_weights,
    repeated_inputs,
    short_conv_inputs,
    short_conv_weights,
    spoiled_pool,
)
from tests.support.gpus import MetaGpu

SPEC = RecurrentSpec(key_heads=2, value_heads=6, key_dim=12, value_dim=8, conv_width=4)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def by_key_head(channels):
    """From Transformers' [every q | every k | every v] along the last axis."""
    parts = channels.tensor_split([SPEC.key_heads * SPEC.key_dim, 2 * SPEC.key_heads * SPEC.key_dim], dim=-1)
    return torch.cat([part.unflatten(-1, (SPEC.key_heads, -1)) for part in parts], dim=-1)


@torch.no_grad()
def test_the_reference_in_chunks_is_transformers_layer():
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    heads = {"linear_num_key_heads": SPEC.key_heads, "linear_num_value_heads": SPEC.value_heads}
    dims = {"linear_key_head_dim": SPEC.key_dim, "linear_value_head_dim": SPEC.value_dim}
    oracle = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=16, **heads, **dims), 0)
    for parameter in oracle.parameters():
        parameter.normal_(std=0.5)
    oracle.A_log -= 2
    oracle.out_proj = torch.nn.Identity()
    conv = by_key_head(oracle.conv1d.weight[:, 0].T).transpose(0, 1)
    weights = DeltaNetWeights(SPEC, conv, oracle.A_log, oracle.dt_bias, oracle.norm.weight, oracle.layer_norm_epsilon)
    ours, pool, x = ReferenceDeltaNet(weights, "cpu"), spoiled_pool(SPEC), torch.randn(30, 16)
    qkvz = torch.cat([by_key_head(oracle.in_proj_qkv(x)).flatten(1), oracle.in_proj_z(x)], dim=1)
    ba = torch.cat([oracle.in_proj_b(x), oracle.in_proj_a(x)], dim=1)

    results = []
    # The last chunk but one leaves block 0 behind, and the last starts from there again.
    for chunk in [(0, 2, 0, 0), (2, 17, 0, 0), (19, 1, 0, 1), (20, 10, 1, 1), (19, 11, 0, 2)]:
        rows = slice(chunk[0], chunk[0] + chunk[1])
        results.append(ours(qkvz[rows], ba[rows], pool, LAYER, *describe([chunk])))
    expected = oracle(x[None])[0]
    torch.testing.assert_close(torch.cat(results), torch.cat([expected, expected[19:]]), atol=1e-4, rtol=1e-4)


def on_tensors(mixer):
    def run(*arguments):
        *inputs, pool, layer, starts, positions, blocks, table_starts = arguments
        batch = Batch(positions, positions, starts, [BlockTables(blocks, table_starts, positions)], starts[1:] - 1)
        return torch.from_numpy(mixer(*(x.numpy() for x in inputs), LayerCache(pool, layer, 0), batch))

    return run


def on_cpu(weights, threads=2):
    return on_tensors(CpuDeltaNet(weights, threads))


# The last has a prompt that keeps the states after its last three tokens.
EVERY_STEP = [*STEPS, *DRAFT_STEPS, [(20, 21, 6, 7, 6, 8)]]


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("sizes", [(2, 6, 12, 8, 4), (3, 3, 40, 72, 2), (1, 2, 128, 128, 4), (2, 2, 7, 24, 1)], ids=str)
def test_the_cpu_kernel_is_the_reference(sizes, threads):
    weights = random_weights(RecurrentSpec(*sizes))
    check_delta_net(on_cpu(weights, threads), weights, EVERY_STEP)


@pytest.mark.parametrize(
    ("sizes", "threads"), [((2, 6, 12, 8, 4), 7), ((3, 3, 40, 72, 2), 1), ((1, 2, 128, 64, 4), 2)], ids=str
)
def test_the_cpu_kernel_of_mamba2(sizes, threads):
    weights = mamba2_weights(RecurrentSpec(*sizes))
    check_delta_net(on_tensors(CpuMamba2(weights, threads)), weights, EVERY_STEP, mamba2_inputs)


@pytest.mark.parametrize("sizes", [(4, 4, 0, 15, 3), (1, 1, 0, 70, 4), (2, 2, 0, 64, 2)], ids=str)
def test_the_cpu_kernel_of_a_short_convolution(sizes):
    weights = short_conv_weights(RecurrentSpec(*sizes))
    check_delta_net(on_tensors(CpuShortConv(weights)), weights, EVERY_STEP, short_conv_inputs)


def test_the_cpu_kernel_on_repeated_tokens_and_saturated_gates():
    weights = random_weights(SPEC)
    check_delta_net(on_cpu(weights), weights, inputs=repeated_inputs)


@pytest.mark.skipif(not IS_X86, reason="Arm's denormals are not slow")
@pytest.mark.parametrize("tokens", [1, 5])
def test_denormals_are_flushed_inside_the_cpu_kernel_only(tokens):
    pool, (qkvz, ba) = StatePool(SPEC, 1, 1, "cpu"), random_inputs(SPEC, tokens)
    pool.state.fill_(1e-39)
    on_cpu(random_weights(SPEC))(qkvz * 0, ba, pool, 0, *describe([(9, tokens, 0, 0)]))
    assert not pool.state.view(torch.int32).any()
    assert (np.float32([1e-37]) / 100).view(np.int32) > 0


# LLVM splits any vector over the registers that there are, so every machine can run either width.
OTHER_WIDTH = """
import importlib.util, pathlib, sys, baton, pytest
path = pathlib.Path(baton.__file__).parent / "kernels/cpu/target.py"
spec = importlib.util.spec_from_file_location("baton.kernels.cpu.target", path)
spec.loader.exec_module(target := importlib.util.module_from_spec(spec))
target.WIDTH, target.TILE_ROWS = (32, 8) if target.WIDTH == 16 else (16, 6)
sys.modules[spec.name] = target
sys.exit(pytest.main(["-q", "--noconftest", "-k", "cpu_kernel", sys.argv[1]]))
"""


@pytest.mark.full
def test_with_the_other_vector_width_and_without_openmp(tmp_path):
    env = os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", OTHER_WIDTH, __file__], env=env, check=False).returncode == 0


def test_blocks_move_between_pools_in_the_specs_layout():
    source, target = StatePool(SPEC, 3, 5, "cpu"), StatePool(SPEC, 3, 4, "cpu")
    source.conv.normal_(), source.state.normal_()
    parts = source.gather(torch.tensor([4, 1]))
    assert [part.shape for part in parts] == [(2, *part.shape(3)) for part in SPEC.parts("bfloat16")]
    target.scatter(torch.tensor([0, 2]), parts)
    for own, original in ((target.conv, source.conv), (target.state, source.state)):
        assert torch.equal(own[[0, 2]], original[[4, 1]]) and not own[[1, 3]].any()


def test_on_a_gpu_they_move_with_no_wait():
    gpu = MetaGpu()
    with gpu.watch_ops(strict=True):
        pool, blocks = StatePool(SPEC, 3, 5, gpu.torch_device), gpu.upload(torch.tensor([4, 1]).int().numpy())
        pool.scatter(blocks, parts := pool.gather(blocks))
    assert [part.shape for part in parts] == [(2, *part.shape(3)) for part in SPEC.parts("bfloat16")]
