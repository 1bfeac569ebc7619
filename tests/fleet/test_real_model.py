"""SmolLM2 against Transformers, by every route."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from baton import LLM, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice, flag
from baton.text.tokenizer import Tokenizer
from tests.support.fleet import serve
from tests.support.oracle import Oracle

MODEL = ModelChoice.model
GREEDY = {"temperature": 0, "max_tokens": 64, "ignore_eos": True}
STORY = "The relay team trained every morning on the track by the river, passing the baton until it felt like nothing. "
TEXTS = [
    "A",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "SELECT name, count(*) FROM runners WHERE",
    '{"name": "Baton", "tags": ["fast", "small"], "version":',
    "1, 1, 2, 3, 5, 8, 13, 21, 34,",
    "请用中文介绍一下长城的历史。",
    "Il était une fois, dans un petit village au bord de la mer,",
    "Emoji test: 🙂🚀🌍 means",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>user\nWrite a haiku about rain.<|im_end|>\n<|im_start|>assistant\n",
    "   \n\n\t leading whitespace, and then",
    "Dear hiring manager,\n\nI am writing to",
    "Q: A train goes 60 km in 45 minutes. What is its speed in km/h?\nA: Let's think step by step.",
    "# Installation\n\n```sh\n",
    "the the the the the the the the the the the the the the the the",
    "\\begin{theorem} For every prime $p$ and integer $a$,",
    STORY,
    STORY * 3 + "One day,",
    STORY * 8 + "In short,",
]
SETTINGS = {
    "plain": {},
    "tiny chunks": {"max_num_batched_tokens": 7},
    "small pool": {"num_gpu_blocks_override": 24},
}


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(open_checkpoint(MODEL, weights=False))


@contextmanager
def through_llm(settings):
    llm = LLM(MODEL, dtype="float32", **settings)

    def generate(prompts):
        results = llm.generate(prompts, SamplingParams(**GREEDY), use_tqdm=False)
        return [(result.outputs[0].token_ids, result.num_cached_tokens) for result in results]

    yield generate, lambda counter: getattr(llm._engine.stats(), counter)


@contextmanager
def through_http(settings, prefill, tokenizer):
    by_text = {tokenizer.token_text(token): token for token in range(49152)}

    def generate_one(prompt):
        reply = fleet.complete(prompt, logprobs=0, **GREEDY)
        tokens = [by_text[text] for text in reply.choices[0].logprobs.tokens]
        return tokens, reply.usage.prompt_tokens_details.cached_tokens

    flags = [f"{flag(name)}={value}" for name, value in settings.items()]
    with serve("--dtype", "float32", "--prefill", prefill, *flags) as fleet, ThreadPoolExecutor(len(TEXTS)) as pool:
        yield lambda prompts: list(pool.map(generate_one, prompts)), lambda counter: fleet.total(counter, "decode")


@pytest.mark.full
@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize("route", ["LLM", "colocated", "fleet"])
def test_greedy_tokens_equal_transformers_cold_and_warm(oracle, tokenizer, route, case):
    prompts, settings = [tokenizer.encode(text, 8192) for text in TEXTS], SETTINGS[case]
    server = through_llm(settings) if route == "LLM" else through_http(settings, int(route == "fleet"), tokenizer)
    with server as (generate, count):
        for cache in ("cold", "warm"):
            answers, cached = zip(*generate(prompts), strict=True)
            assert {len(answer) for answer in answers} == {64}
            near_ties = sum(map(oracle.check_greedy, prompts, answers))
            print(f"{route}, {case}, {cache}: {near_ties} near-ties, {sum(cached)} tokens cached")
        assert (count("preemptions") > 0) == (case == "small pool")
        assert (count("prompt_tokens_loaded") > 0) == (route == "fleet")
        if case != "small pool":
            assert list(cached) == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]


def test_the_default_fleet_chats_and_hands_off(oracle, tokenizer):
    LLM(MODEL)  # compiles the kernels once, rather than in each worker
    with serve() as fleet:
        prompt = tokenizer.encode(STORY * 30, 8192)[:500]
        reply = fleet.complete(prompt, logprobs=0, **GREEDY | {"max_tokens": 2})
        decode = fleet.workers()["decode-0"]
        assert (reply.usage.prompt_tokens, decode["prompt_tokens_loaded"], decode["prompt_tokens_computed"]) == (
            500,
            496,
            4,
        )
        # The default KV is 16-bit, which is judged by closeness.
        answer = tokenizer.encode(reply.choices[0].text, 8192)
        expected = oracle.logits(prompt, answer).log_softmax(1)[[0, 1], answer]
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=0.02)

        messages = [{"role": "user", "content": "What is the capital of France?"}]
        [choice] = fleet.client.chat.completions.create(model=MODEL, messages=messages, temperature=0).choices
        assert "Paris" in choice.message.content
        assert choice.finish_reason == "stop"
