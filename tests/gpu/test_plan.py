"""How a decode step's attention is shared out among an H100's processors."""

import pytest
import torch

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.kernels.cuda import attention
from baton.kernels.cuda.attention_plan import Plans
from baton.kernels.cuda.latent import attention as latent
from baton.kernels.self_check import make_batch
from tests.support.gpus import H100

# KV heads, their queries and their size. DeepSeek-V3's are those of one rank in eight.
HEADS = {
    "llama-8b": (8, 4, 128),
    "qwen3.5-35b-a3b": (2, 8, 256),
    "gpt-oss-20b": (8, 8, 64),
    "deepseek-v3": (1, 16, 512),
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("contexts", [[32768], [4096] * 8, [30000, *[100] * 7]], ids=["one", "a few", "a long one"])
def test_even_a_small_batch_gives_every_processor_a_like_share(gpu, name, contexts):
    kv_heads, group, dim = HEADS[name]
    if name == "deepseek-v3":
        kv_heads, [launch] = latent.choose_launches(group, dim, 2, H100, decode=True, sparse=False, fp8=False)
    else:
        [launch] = attention.choose_launches(group, dim, 2, H100, decode=True)
    tables = torch.zeros(len(contexts), 1, dtype=torch.int64)
    batch = make_batch(tables, [(each - 1, each) for each in contexts], gpu.torch_device)
    jobs = Plans().planner(batch, batch.tables[0])(launch.division(1, WHOLE_CONTEXT, kv_heads, H100)).tolist()
    keys = [(position + 1) / splits for _, count, position, _, _, splits, *_ in jobs if count]
    assert len(keys) * kv_heads >= H100.processors
    assert max(keys) <= sum(contexts) * kv_heads / H100.processors
