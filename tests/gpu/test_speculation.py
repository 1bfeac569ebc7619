import pytest
import torch

from tests.support.engines import make_engine, make_request, run
from tests.support.heads import save_random_head
from tests.support.tiny import random_tokens

# The interpreter is slow, so there it is one proposer: the one with most code on the device.
METHODS = ["ngram", "draft_model", "eagle", "eagle3", "medusa"] if torch.cuda.is_available() else ["eagle3"]


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
def test_drafts_change_no_token(gpu, checkpoint, oracle, tmp_path, method):
    model = checkpoint.folder if method == "draft_model" else save_random_head(tmp_path, method, checkpoint.config)
    config = {"method": method, "model": str(model), "num_speculative_tokens": 2, "adaptive": False}
    engine = make_engine(checkpoint, on=gpu, speculative_config=config, max_num_seqs=1, max_num_batched_tokens=32)
    prompt = random_tokens(5, seed=1) * 3
    [answer] = run(engine, make_request(prompt, max_tokens=4))
    oracle.check_greedy(prompt, answer)
    assert engine.stats().draft_tokens or method == "ngram"
