"""Images on the Triton kernels, against Transformers."""

import pytest

from baton.checkpoint.files import open_checkpoint
from tests.support.engines import make_engine, run

images = pytest.importorskip("tests.support.images", reason="a stock PyTorch image lacks what prompts with images need")


@pytest.mark.full
@pytest.mark.parametrize("name", ["Qwen3VL", "Gemma3"])
def test_an_image_runs_eagerly_and_its_answer_in_graphs(gpu, tmp_path, name):
    checkpoint = open_checkpoint(str(images.save_vision_model(tmp_path, name)), weights=True)
    parts = images.picture(0), "stop"
    engine = make_engine(checkpoint, on=gpu, max_num_seqs=1, max_num_batched_tokens=16, max_model_len=64)
    assert engine.failed_kernels == []
    [answer] = run(engine, images.request_for(checkpoint, *parts, max_tokens=4))
    oracle = images.VisionOracle(tmp_path, images.transformers_processor(tmp_path, name))
    assert oracle.logprobs(oracle.inputs(*parts), answer).argmax(dim=1).tolist() == answer
