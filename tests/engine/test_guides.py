import re
import threading
from dataclasses import replace

import pytest

from baton import BatonError, SamplingParams, StructuredOutputsParams
from baton.core.request import Finish
from baton.engine.sampling import structured_output
from baton.text.grammar import GrammarWriter
from baton.text.turn import Thinking, Turn
from tests.support.engines import make_engine, make_request, run
from tests.support.tiny import EOS, random_tokens

PATTERN = "([a-c]{2}[0-9]é){8,12}"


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


def test_a_grammar_that_fails_in_a_worker_ends_its_request_alone(tiny_checkpoint, guided):
    engine = make_engine(tiny_checkpoint)
    requests = replace(make_request([5]), grammar="start: missing"), guided(engine, 0, [EOS]), make_request([5])
    for request in requests:
        engine.add(request)
    endings = {}
    while engine.has_requests:
        endings |= {output.request_id: output.finish for output in engine.step()}
    assert [endings[request.id] for request in requests] == [Finish.GRAMMAR_FAILED] * 2 + [Finish.LENGTH]


def test_a_mask_that_holds_up_the_step_ends_its_request(tiny_llm, monkeypatch):
    monkeypatch.setattr(structured_output, "_LONGEST_MASK_SECONDS", 0)
    with pytest.raises(BatonError, match="too complex"):
        tiny_llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+")), use_tqdm=False)
