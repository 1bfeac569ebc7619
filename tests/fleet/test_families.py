"""Models with windows, latents and recurrent state, in a fleet of real processes."""

import pytest

from baton import LLM, SamplingParams
from tests.support.fleet import serve
from tests.support.tiny import random_tokens, save_tiny_model

PARAMS = {"temperature": 1, "seed": 5, "max_tokens": 2000, "ignore_eos": True}
OTHERS = ["Gemma4ForConditionalGeneration", "GlmMoeDsaForCausalLM", "NemotronHForCausalLM", "GptOssForCausalLM"]


@pytest.mark.parametrize(
    "architecture",
    ["Qwen3_5ForConditionalGeneration", *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)],
)
def test_a_stream_is_handed_off_and_survives_its_workers_death(tmp_path, architecture):
    folder, prompt = save_tiny_model(tmp_path, architecture), random_tokens(300, seed=0)
    with serve(folder, "--dtype", "float32", "--language-model-only") as fleet:
        chunks, texts = iter(fleet.complete(prompt, stream=True, **PARAMS)), []
        while not fleet.total("generated_tokens", "decode"):
            texts.append(next(chunks).choices[0].text)
        assert fleet.total("prompt_tokens_loaded", "decode") == 288
        fleet.kill_worker("decode-0")
        texts += [chunk.choices[0].text for chunk in chunks]
        fleet.wait_until_idle()
        assert fleet.total("generated_tokens", "prefill") > 1
    [expected] = LLM(folder, dtype="float32").generate(prompt, SamplingParams(**PARAMS), use_tqdm=False)[0].outputs
    assert "".join(texts) == expected.text
