import json
import os
import subprocess
import sys

import pytest

from baton import LLM, SamplingParams
from tests.support.tiny import random_tokens


def expected_logprobs(oracle, tokens):
    return oracle.logits(tokens[:1], tokens[1:]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()


def test_echo_scores_the_prompt_even_when_it_is_cached(fleet, tiny_oracle):
    prompt = random_tokens(600, seed=6001)
    fleet.complete(prompt)
    with fleet.counting() as growth:
        reply = fleet.complete([prompt, prompt[:1]], echo=True, logprobs=2, max_tokens=3, ignore_eos=True, n=2)
    assert growth["decode-0"]["prompt_tokens_computed"] <= 2 * 16 + 2
    for choice in reply.choices[:2]:
        first, *scores = choice.logprobs.token_logprobs
        assert (first, len(scores)) == (None, 602)
        assert scores[:599] == pytest.approx(expected_logprobs(tiny_oracle, prompt), abs=1e-3)
    assert len(reply.choices[3].logprobs.tokens) == 4


def test_echo_streamed_and_with_no_answer(fleet):
    prompt, options = "the 你 runner", {"echo": True, "logprobs": 0, "seed": 1}
    [whole] = fleet.complete(prompt, **options).choices
    chunks = [chunk.choices[0] for chunk in fleet.complete(prompt, stream=True, **options)]
    assert whole.text == "".join(chunk.text for chunk in chunks) != prompt
    assert whole.logprobs.text_offset == [offset for chunk in chunks for offset in chunk.logprobs.text_offset]

    reply = fleet.complete(prompt, max_tokens=0, **options)
    [alone] = reply.choices
    assert (alone.text, reply.usage.completion_tokens) == (prompt, 0)
    assert prompt[alone.logprobs.text_offset[-1] :] == alone.logprobs.tokens[-1]
    assert fleet.complete(prompt, echo=True, max_tokens=0).choices[0].logprobs is None


@pytest.mark.parametrize("overlapped", [False, True])
def test_llm_scores_prompts_through_small_chunks_and_preemption(tiny_model, tiny_oracle, overlapped):
    settings = {"max_num_batched_tokens": 7, "num_gpu_blocks_override": 7, "async_scheduling": overlapped}
    llm, prompts = LLM(tiny_model, dtype="float32", **settings), [random_tokens(n, seed=n) for n in (15, 47, 31, 2)]
    results = llm.generate(prompts, SamplingParams(prompt_logprobs=1, max_tokens=30, ignore_eos=True), use_tqdm=False)
    assert llm._engine.stats().preemptions
    for prompt, result in zip(prompts, results, strict=True):
        scores = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
        assert scores == pytest.approx(expected_logprobs(tiny_oracle, prompt), abs=1e-3)


HARNESS = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

model, url, questions, out = sys.argv[1:]
task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": questions}}}
task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
task |= {"doc_to_text": "Question: {{question}}\\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "label"}
backends = {
    "hf": {"pretrained": model, "dtype": "float32", "device": "cpu"},
    "local-completions": {"model": "tiny", "tokenizer": model, "base_url": url + "/v1/completions", "batch_size": 4},
}
backends["hf"]["add_bos_token"] = backends["local-completions"]["add_bos_token"] = True
manager = TaskManager(include_defaults=False)
runs = [simple_evaluate(*b, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0) for b in backends.items()]
scores = [[score for sample in run["samples"]["quiz"] for score, _ in sample["filtered_resps"]] for run in runs]
json.dump(scores, open(out, "w"))
"""


@pytest.mark.full
def test_lm_evaluation_harness_gets_the_log_likelihoods_of_its_own_backend(fleet, tiny_model, tmp_path):
    questions = [
        {
            "question": f"What does runner {n} pass to the next?",
            "choices": ["the baton", "a gate", "nothing"],
            "label": 0,
        }
        for n in range(6)
    ]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, questions)))
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-c", HARNESS, tiny_model, fleet.url, "quiz.jsonl", "scores.json"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    own, served = json.loads((tmp_path / "scores.json").read_text())
    print("largest difference:", max(abs(a - b) for a, b in zip(own, served, strict=True)))
    assert len(own) == 18
    assert served == pytest.approx(own, abs=1e-3)
