import subprocess
import sys

import pytest

from baton import LLM, BatonError, SamplingParams
from tests.support.tiny import EOS, VOCAB_SIZE, forcing, random_tokens

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
PROMPTS = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 32, 33, 70, 120)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 5}, {"num_gpu_blocks_override": 12}, {"enable_prefix_caching": False}],
    ids=str,
)
def test_greedy_tokens_equal_transformers_cold_and_warm(tiny_model, tiny_oracle, settings):
    llm = LLM(tiny_model, dtype="float32", **settings)
    for _ in range(2):
        results = llm.generate(PROMPTS, GREEDY, use_tqdm=False)
        for prompt, result in zip(PROMPTS, results, strict=True):
            assert (result.prompt_token_ids, len(result.outputs[0].token_ids)) == (prompt, 40)
            tiny_oracle.check_greedy(prompt, result.outputs[0].token_ids)
    assert (llm._engine.stats().preemptions > 0) == ("num_gpu_blocks_override" in settings)
    assert results[-1].num_cached_tokens == (112 if settings.keys() <= {"max_num_batched_tokens"} else 0)


def test_a_seeded_answer_survives_batching_chunks_and_preemption(tiny_model, tiny_llm):
    params = SamplingParams(seed=3, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.2, max_tokens=40, n=2)
    cramped = LLM(tiny_model, dtype="float32", num_gpu_blocks_override=12, max_num_batched_tokens=7)
    alone = [tiny_llm.generate(prompt, params, use_tqdm=False)[0].outputs for prompt in PROMPTS]
    assert [result.outputs for result in cramped.generate(PROMPTS, params, use_tqdm=False)] == alone


def test_choices_differ_and_without_a_seed_so_do_calls(tiny_llm):
    results = tiny_llm.generate(["the", "the"], SamplingParams(n=3, ignore_eos=True), use_tqdm=False)
    assert [answer.index for answer in results[0].outputs] == [0, 1, 2]
    assert len({tuple(answer.token_ids) for result in results for answer in result.outputs}) == 6


def test_logprobs_equal_transformers(tiny_llm, tiny_oracle):
    [answer] = tiny_llm.generate(PROMPTS[4], SamplingParams(seed=0, logprobs=3), use_tqdm=False)[0].outputs
    expected = tiny_oracle.logits(PROMPTS[4], answer.token_ids).log_softmax(1)
    for token, logprobs, row in zip(answer.token_ids, answer.logprobs, expected, strict=True):
        assert logprobs.keys() == {token, *row.topk(3).indices.tolist()}
        for candidate, entry in logprobs.items():
            assert entry.logprob == pytest.approx(row[candidate].item(), abs=1e-4)
            assert entry.rank == 1 + (row > row[candidate]).sum()


@pytest.mark.parametrize(
    ("params", "tokens", "finish"),
    [
        ({}, [20, EOS], "stop"),
        ({"ignore_eos": True}, [20, EOS, 21, 22], "length"),
        ({"ignore_eos": True, "stop_token_ids": [21]}, [20, EOS, 21], "stop"),
        ({"min_tokens": 2}, [20, 21, EOS], "stop"),
    ],
    ids=str,
)
def test_what_ends_an_answer(tiny_llm, params, tokens, finish):
    [answer] = tiny_llm.generate([50], SamplingParams(**forcing([20, EOS, 21, 22]), **params))[0].outputs
    assert (answer.token_ids, answer.finish_reason) == (tokens, finish)


def test_an_answer_ends_at_the_context_limit(tiny_model):
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    [answer] = LLM(tiny_model, max_model_len=20).generate([5] * 15, params)[0].outputs
    assert (len(answer.token_ids), answer.finish_reason) == (5, "length")


def test_a_salt_has_a_cache_of_its_own(tiny_llm):
    prompts = [{"prompt_token_ids": random_tokens(40, 77), "cache_salt": salt} for salt in "aba"]
    assert [result.num_cached_tokens for result in tiny_llm.generate(prompts, use_tqdm=False)] == [0, 0, 32]


def test_chat_takes_one_conversation_or_several_and_shows_progress(tiny_llm, capsys):
    conversation = [{"role": "user", "content": "hi"}]
    [one] = tiny_llm.chat(conversation, GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""
    assert one.outputs == tiny_llm.generate("<s>user: hi</s>assistant:", GREEDY, use_tqdm=False)[0].outputs
    assert [result.outputs for result in tiny_llm.chat([conversation] * 2, GREEDY)] == [one.outputs] * 2
    assert "2/2" in capsys.readouterr().err


def test_an_interrupt_in_mid_step_leaves_no_half_computed_block_cached(tiny_llm, tiny_oracle, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    prompt = random_tokens(60, seed=123)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tiny_llm._engine._executor.runner, "forward", interrupt)
        tiny_llm.generate(prompt, GREEDY)
    tiny_oracle.check_greedy(prompt, tiny_llm.generate(prompt, GREEDY)[0].outputs[0].token_ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([[5], [VOCAB_SIZE]]), "token ids run from 0 to 299"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.generate([None]), "A prompt is"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "1 items for 2 prompts"),
        (lambda llm: llm.generate("a", SamplingParams(min_tokens=1, stop_token_ids=range(VOCAB_SIZE))), "rule out"),
        (lambda llm: llm.chat([]), "at least one"),
        (lambda _: SamplingParams(top_p="high"), "top_p must be a number"),
        (lambda _: SamplingParams(logprobs=True), "logprobs must be a whole number"),
        (lambda _: SamplingParams(stop=iter("ab")), "stop must be a list"),
        (lambda _: SamplingParams(stop_token_ids=2), "stop_token_ids must be a list"),
        (lambda _: SamplingParams(logit_bias=[1]), "logit_bias must be a dict"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "must be SamplingParams"),
        (lambda llm: llm.generate(None), "A prompt is"),
        (lambda llm: llm.chat(5), "at least one"),
        (lambda llm: llm.chat([], tools=5), "tools must be a list"),
        (lambda _: LLM(chat_template=5), "chat_template must be text"),
        (lambda _: LLM(None), "hub name or a folder"),
        (lambda _: LLM("~nobody-of-this-name/model"), "not a folder or a hub name"),
        (lambda _: LLM("x" * 300), "not a folder or a hub name"),
        (lambda _: LLM(dtype="int3"), "--dtype must be one of"),
        (lambda _: LLM(dtyp="auto"), "no setting 'dtyp'"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing_behind(tiny_llm, call, message):
    with pytest.raises(BatonError, match=message):
        call(tiny_llm)
    assert not tiny_llm._engine.has_requests


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("from baton import SamplingParams; import baton_cli.main, baton_cli.serve", ["torch", "transformers", "grpc"]),
        (
            "import baton.engine.engine, baton.kernels.cpu",
            ["grpc", "redis", "prometheus_client", "fastapi", "pydantic", "cyclopts", "rich"],
        ),
    ],
)
def test_imports_stay_light(statement, absent):
    code = f"import sys; {statement}; print(sys.modules.keys() & {absent})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
