"""Images through a fleet of real processes."""

from pathlib import Path

import anthropic
import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from baton import LLM, SamplingParams
from tests.support.fleet import serve
from tests.support.images import VisionOracle, data_url, picture, save_vision_model, user

PARAMS = {"temperature": 1, "seed": 5, "max_tokens": 2000, "ignore_eos": True}
QUESTION = " the runner passes the baton to the next runner, and then the other runners stop and wait there by a gate"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat(fleet, *parts, stream=False, **options):
    return fleet.client.chat.completions.create(model="", messages=[user(*parts)], stream=stream, extra_body=options)


@pytest.mark.full
@pytest.mark.parametrize("name", ["Qwen3_5", "Gemma4"])
def test_a_picture_is_handed_off_hit_again_and_survives_its_workers_death(tmp_path, name):
    folder, parts = save_vision_model(tmp_path, name), (picture(0), QUESTION)
    with serve(folder, "--dtype", "float32") as fleet:
        with fleet.counting() as growth:
            usage = chat(fleet, *parts, max_tokens=4, ignore_eos=True).usage
        # The decode worker computed only the question's end, so it ran no tower.
        assert growth["decode-0"]["prompt_tokens_loaded"] == usage.prompt_tokens // 16 * 16
        assert growth["decode-0"]["prompt_tokens_computed"] < 16
        for seed in range(4):  # nor does it where the picture ends in the prompt's last block
            with fleet.counting() as growth:
                chat(fleet, "-" * 4 * seed, picture(3 + seed), max_tokens=20, ignore_eos=True)
            assert growth["decode-0"]["generated_tokens"]
            assert growth["decode-0"]["prompt_tokens_computed"] <= len("/assistant:")
        assert chat(fleet, picture(1), QUESTION, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0

        image = {"type": "input_image", "image_url": data_url(picture(0)), "detail": "auto"}
        asked = [{"role": "user", "content": [image, {"type": "input_text", "text": f"{QUESTION} or not"}]}]
        response = fleet.client.responses.create(model="", input=asked, max_output_tokens=1)
        assert response.usage.input_tokens_details.cached_tokens > usage.prompt_tokens - 32
        source = {"type": "base64", "media_type": "image/png", "data": data_url(picture(0)).partition(",")[2]}
        asked = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}]
        message = anthropic.Anthropic(base_url=fleet.url, api_key="-").messages.create(
            model="", messages=asked, max_tokens=1
        )
        assert message.usage.cache_read_input_tokens > usage.prompt_tokens - 32
        assert "libtorch" not in Path(f"/proc/{router_pid(fleet)}/maps").read_text()

        fleet.wait_until_idle()
        before, tokens = fleet.total("generated_tokens", "decode"), []
        chunks = iter(chat(fleet, picture(2), QUESTION, stream=True, return_token_ids=True, **PARAMS))
        while fleet.total("generated_tokens", "decode") == before:
            tokens += getattr(next(chunks).choices[0], "token_ids", [])
        before = fleet.total("generated_tokens", "prefill")
        fleet.kill_worker("decode-0")
        tokens += [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", [])]
        fleet.wait_until_idle()
        assert fleet.total("generated_tokens", "prefill") > before + 1
    [alone] = LLM(folder, dtype="float32").chat([user(picture(2), QUESTION)], SamplingParams(**PARAMS), use_tqdm=False)
    assert tokens == alone.outputs[0].token_ids


def router_pid(fleet):
    return fleet.forks()[0].ppid()


@pytest.mark.full
def test_smolvlm_gives_transformers_greedy_tokens_on_photographs():
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    temple, flower = map(Path, load_sample_images().filenames)
    portrait = Path(get_sample_data("grace_hopper.jpg", asfileobj=False))
    question = "What does this photograph show? Describe its subject, its colours and its background in one sentence."
    folder = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]))
    answers = {}
    # A photograph is then five tiles, and not thirteen or more.
    with serve(SMOLVLM, "--dtype", "float32", "--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}') as fleet:
        for photo in (temple, flower, portrait):
            with fleet.counting() as growth:
                answers[photo] = chat(
                    fleet, photo.read_bytes(), question, temperature=0, max_tokens=24, return_token_ids=True
                )
            assert growth["decode-0"]["prompt_tokens_loaded"] == answers[photo].usage.prompt_tokens // 16 * 16

    images = Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": 1024})
    whole = Idefics3Processor.from_pretrained(folder, image_processor=images)
    oracle = VisionOracle(folder, whole)
    for photo, answer in answers.items():
        inputs, [choice] = oracle.inputs(Image.open(photo), question), answer.choices
        print(photo.name, choice.message.content)
        assert answer.prompt_token_ids == inputs["input_ids"][0].tolist()
        expected = oracle.logprobs(inputs, choice.token_ids)
        assert expected.argmax(dim=1).tolist() == choice.token_ids
    assert "flower" in answers[flower].choices[0].message.content
