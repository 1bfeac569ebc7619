import json
import re
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import wait
from dataclasses import replace
from itertools import cycle

import pytest

from baton import BatonError, SamplingParams, StructuredOutputsParams
from baton.checkpoint.files import open_checkpoint
from baton.core.request import Finish
from baton.engine.sampling import guide, masks
from baton.engine.sampling.guide import Guide
from baton.text.grammar import GrammarWriter
from baton.text.turn import Thinking, Turn
from tests.support.engines import make_engine, make_request, run
from tests.support.tiny import EOS, random_tokens, save_tiny_model

PATTERN = "([a-c]{2}[0-9]é){8,12}"
AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"


@pytest.fixture
def guided(tiny_tokenizer):
    def make(engine, seed, generated=()):
        turn = Turn(thinking=Thinking.NEVER, shape=StructuredOutputsParams(regex=PATTERN))
        request = make_request(random_tokens(20, seed), generated, temperature=1, seed=seed, max_tokens=99)
        return replace(request, grammar=turn.grammar(GrammarWriter(tiny_tokenizer, engine.grammars)))

    return make


def test_overlap_preemption_and_a_resume_change_no_guided_answer(tiny_checkpoint, tiny_tokenizer, guided):
    plain = make_engine(tiny_checkpoint)
    expected = run(plain, *(guided(plain, seed) for seed in range(4)))
    assert all(answer[-1] == EOS and re.fullmatch(PATTERN, tiny_tokenizer.decode(answer[:-1])) for answer in expected)
    tight = make_engine(tiny_checkpoint, async_scheduling=True, num_gpu_blocks_override=8)
    assert run(tight, *(guided(tight, seed) for seed in range(4)), make_request([5]))[:4] == expected
    assert tight.stats().preemptions
    for cut in range(1, 7):  # one of them is inside a character
        assert run(plain, guided(plain, 0, expected[0][:cut])) == [expected[0][cut:]]


def test_steps_go_on_while_a_grammar_compiles_and_it_can_be_aborted(tiny_checkpoint, guided, monkeypatch):
    engine, compiled = make_engine(tiny_checkpoint), threading.Event()
    request, start = guided(engine, 0), engine.grammars.start
    monkeypatch.setattr(engine.grammars, "start", lambda grammar: compiled.wait() and start(grammar))
    engine.add(request)
    engine.add(make_request([5]))
    assert sum(len(engine.step()) for _ in range(8)) == 8
    assert engine.stats().waiting == 1
    engine.abort(request.id)
    compiled.set()
    assert not engine.has_requests


def outputs_of(engine, *requests, until=lambda _: False):
    outputs = []
    for request in requests:
        engine.add(request)
    engine.wakeup.set()
    while engine.has_requests and not until(outputs):
        engine.wait_for_work()
        outputs += engine.step()
    return outputs


def endings(engine, *requests):
    found = {output.request_id: output.finish for output in outputs_of(engine, *requests)}
    assert engine.stats().kv_blocks_used == 0
    return [found[request.id] for request in requests]


def tokens_of(request, outputs):
    return [token for output in outputs if output.request_id == request.id for token in output.token_ids]


class HeldMasks:
    """The masks of answers of a given length, and only those, wait until they are released."""

    def __init__(self, monkeypatch, generated):
        self.released, self.built, build = threading.Event(), Counter(), Guide.build_masks

        def held(own, token_ids, drafts=()):
            self.built[own] += 1
            if len(token_ids) == 20 + generated:
                self.released.wait()
            return build(own, token_ids, drafts)

        monkeypatch.setattr(Guide, "build_masks", held)


@pytest.fixture
def hold(monkeypatch):
    made = []
    yield lambda generated: made.append(HeldMasks(monkeypatch, generated)) or made[-1]
    for each in made:
        each.released.set()


@pytest.fixture
def all_costly(monkeypatch):
    monkeypatch.setattr(masks, "CHEAP_SECONDS", 0)
    monkeypatch.setattr(masks, "STEP_SECONDS", 0)


def test_a_grammar_that_fails_in_a_worker_ends_its_request_alone(tiny_checkpoint, guided):
    engine = make_engine(tiny_checkpoint)
    requests = replace(make_request([5]), grammar="start: missing"), guided(engine, 0, [EOS, 5]), make_request([5])
    assert endings(engine, *requests) == [Finish.GRAMMAR_FAILED] * 2 + [Finish.LENGTH]


def test_a_tokenizer_may_have_more_tokens_than_the_model(tiny_model, tmp_path, tiny_tokenizer):
    described = json.loads((shutil.copytree(tiny_model, tmp_path / "model") / "tokenizer.json").read_text())
    first = len(described["model"]["vocab"])
    described["added_tokens"] += [
        described["added_tokens"][0] | {"id": first + n, "content": f"<{n}>"} for n in range(99)
    ]
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(described))
    engine = make_engine(open_checkpoint(str(tmp_path / "model"), weights=True))
    assert engine.grammars.tokenizer.vocab_size > engine.limits.vocab_size + 32
    [answer] = run(engine, replace(make_request([5]), grammar='start: "xyz"'))
    assert tiny_tokenizer.decode(answer[:-1]) == "xyz"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"async_scheduling": True, "num_gpu_blocks_override": 8},
        {"speculative_config": {"method": "ngram"}},
        {"speculative_config": {"method": "ngram", "adaptive": False}, "async_scheduling": True},
    ],
    ids=["plain", "overlapped and preempted", "with drafts", "with overlapped drafts"],
)
def test_masks_from_the_background_change_no_answer(tiny_checkpoint, guided, request, settings):
    engine = make_engine(tiny_checkpoint, **settings)
    expected = run(engine, *(guided(engine, seed) for seed in range(4)))
    request.getfixturevalue("all_costly")
    assert run(engine, *(guided(engine, seed) for seed in range(4)), make_request([5], max_tokens=30))[:4] == expected


@pytest.mark.usefixtures("all_costly")
def test_steps_go_on_beside_a_costly_mask_and_an_abort_ends_the_work(tiny_checkpoint, guided, hold):
    engine, held = make_engine(tiny_checkpoint), hold(1)
    first, *aborted = (guided(engine, seed) for seed in range(3))
    outputs_of(engine, first, *aborted, until=lambda outputs: len(outputs) == 3 and max(held.built.values()) == 2)
    plain = make_request([5])
    outputs = outputs_of(engine, plain, until=lambda outputs: len(outputs) == 8)
    assert len(tokens_of(plain, outputs)) == 8
    for each in (first, *aborted):
        engine.abort(each.id)
    assert not engine.has_requests
    held.released.set()
    engine._masks._background._thread.shutdown()
    assert sorted(held.built.values()) == [1, 1, 2], "only the mask that had begun was built"
    assert engine.stats().preemptions == 0


@pytest.mark.parametrize(("architecture", "overlaps"), [("LlamaForCausalLM", True), ("Qwen3NextForCausalLM", False)])
def test_a_step_leaves_a_mask_that_takes_too_long_and_the_answer_is_the_same(
    tmp_path, guided, hold, monkeypatch, architecture, overlaps
):
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, architecture)), weights=True)
    engine = make_engine(checkpoint, async_scheduling=overlaps)
    [expected], held = run(engine, guided(engine, 0)), hold(3)
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(masks, "CHEAP_SECONDS", 0.005)
    slow, other = guided(engine, 0), replace(make_request([5], max_tokens=40), grammar="start: /[a-z]{999}/")
    outputs = outputs_of(engine, slow, until=lambda outputs: len(outputs) == 2)
    outputs += outputs_of(engine, until=lambda _: engine.stats().preemptions)
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 600)
    plain = make_request([5])
    outputs += outputs_of(engine, plain, until=lambda outputs: len(tokens_of(plain, outputs)) == 8)
    assert len(tokens_of(slow, outputs)) <= 3
    held.released.set()
    outputs += outputs_of(engine, other)
    assert tokens_of(slow, outputs) == expected
    assert engine.stats().kv_blocks_used == 0


@pytest.mark.parametrize(("seconds", "left"), [([0.005], 3), ([0.005, 0.005, 0.005, 0], 0)])
def test_a_step_leaves_the_rest_of_a_run_of_slow_masks(tiny_checkpoint, guided, monkeypatch, seconds, left):
    engine, build, costs = make_engine(tiny_checkpoint), Guide.build_masks, cycle(seconds)
    requests = [guided(engine, seed) for seed in range(7)]
    monkeypatch.setattr(Guide, "build_masks", lambda *args: replace(build(*args), seconds=0))
    expected = run(engine, *requests)
    monkeypatch.setattr(Guide, "build_masks", lambda *args: replace(build(*args), seconds=next(costs)))
    for request in requests:
        engine.add(request)
    wait([job.guide for job in engine._guides.waiting.values()])
    outputs = engine.step()
    assert engine.stats().preemptions == left
    outputs += outputs_of(engine)
    assert [tokens_of(request, outputs) for request in requests] == expected


def test_a_step_waits_for_a_mask_whose_thread_merely_has_no_core(tiny_checkpoint, guided, hold, monkeypatch):
    engine, held = make_engine(tiny_checkpoint), hold(3)
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(time, "process_time", lambda: 0)
    threading.Timer(0.2, held.released.set).start()
    assert endings(engine, guided(engine, 0)) == [Finish.STOP]
    assert engine.stats().preemptions == 0


def test_an_ambiguous_grammar_is_refused_with_all_its_choices_and_alone(tiny_checkpoint, guided):
    engine, params = make_engine(tiny_checkpoint, num_gpu_blocks_override=400), {"min_tokens": 999, "max_tokens": 999}
    choices = [replace(make_request([5], temperature=1, seed=seed, **params), grammar=AMBIGUOUS) for seed in range(4)]
    found = endings(engine, *choices, guided(engine, 0), make_request([5]))
    assert found == [Finish.GRAMMAR_TOO_COSTLY] * 4 + [Finish.STOP, Finish.LENGTH]


def test_an_answer_that_comes_from_another_worker_has_the_same_budget(tiny_checkpoint, tiny_tokenizer, monkeypatch):
    monkeypatch.setattr(guide, "usual_budget", lambda *_: 0.001)
    letters = tiny_tokenizer.encode("x", 9, add_special_tokens=False) * 900
    resumed = replace(make_request([5], letters, max_tokens=999), grammar=AMBIGUOUS)
    monkeypatch.delattr(Guide, "build_masks")
    assert endings(make_engine(tiny_checkpoint), resumed) == [Finish.GRAMMAR_TOO_COSTLY]


@pytest.mark.parametrize(
    ("seconds", "failure"),
    [([0.9, 0, 0.9, 0], None), ([0.01] * 9, None), ([0, 0.02, 0.02], Finish.GRAMMAR_TOO_COSTLY)],
)
def test_one_slow_mask_is_allowed_but_not_two_in_a_row(tiny_llm, monkeypatch, seconds, failure):
    request = replace(make_request([5]), grammar="start: /a+/")
    own = Guide(tiny_llm._engine.grammars.start(request.grammar), request, 300)
    for each in seconds:
        monkeypatch.setattr(time, "thread_time", iter([0, each, each]).__next__)
        found = own.build_masks([5]).failure
    assert found is failure


def test_one_mask_past_the_longest_ends_its_request(tiny_llm, monkeypatch):
    monkeypatch.setattr(guide, "LONGEST_MASK_SECONDS", 0)
    with pytest.raises(BatonError, match="budget of CPU time"):
        tiny_llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+")), use_tqdm=False)
