from dataclasses import replace

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.engine.defaults import settle_defaults
from baton.engine.kv_cache.capacity import fit_to_model
from baton.kernels.device import GpuInfo
from tests.support.encoders import LONGEST, save_encoder
from tests.support.gpus import H100

T4 = GpuInfo("Tesla T4", (7, 5), 40)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return open_checkpoint(str(save_encoder(tmp_path_factory.mktemp("encoder"))), weights=False).config


@pytest.mark.parametrize(
    ("weights", "gpu_info", "expected"),
    [
        ("bfloat16", None, ("bfloat16", 256, False)),
        ("float32", None, ("float16", 256, False)),
        ("bfloat16", H100, ("bfloat16", 8192, True)),
        ("float16", H100, ("float16", 8192, True)),
        ("float32", H100, ("bfloat16", 8192, True)),
        ("float32", T4, ("float16", 8192, True)),
    ],
)
def test_defaults_follow_the_device(tiny_checkpoint, weights, gpu_info, expected):
    config = settle_defaults(EngineConfig(), replace(tiny_checkpoint.config, dtype=weights), gpu_info)
    assert (config.kv_dtype, config.max_num_batched_tokens, config.async_scheduling) == expected


@pytest.mark.parametrize(
    ("given", "gpu_info", "expected"), [(None, None, 512), (None, H100, 8192), (100, None, 100), (10, None, LONGEST)]
)
def test_an_encoders_step_is_large_by_default_and_always_holds_its_longest_input(encoder, given, gpu_info, expected):
    config = settle_defaults(EngineConfig(max_num_batched_tokens=given), encoder, gpu_info)
    assert fit_to_model(config, encoder).max_num_batched_tokens == expected


@pytest.mark.parametrize(
    ("weights", "fits_float16", "expected"),
    [("float32", True, "float16"), ("float32", False, "bfloat16"), ("bfloat16", True, "bfloat16")],
)
def test_float32_weights_that_only_pool_get_float16_on_a_gpu_if_they_fit(encoder, weights, fits_float16, expected):
    model = replace(encoder, dtype=weights, family=replace(encoder.family, fits_float16=fits_float16))
    assert settle_defaults(EngineConfig(), model, H100).dtype == expected
