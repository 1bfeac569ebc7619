import pytest

from baton import LLM, BatonError, SamplingParams


def test_a_profile_ends_when_it_is_stopped_or_has_its_steps(tiny_model, tiny_llm, tmp_path):
    llm = LLM(tiny_model, dtype="float32", profiler_config={"torch_profiler_dir": str(tmp_path), "max_iterations": 3})
    for tokens, traces in [(2, 0), (3, 2)]:
        llm.start_profile()
        llm.generate([5], SamplingParams(max_tokens=tokens, ignore_eos=True), use_tqdm=False)
        assert len(list(tmp_path.glob("*.pt.trace.json.gz"))) == traces
        llm.stop_profile()
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(BatonError, match="profiles need a folder"):
        tiny_llm.start_profile()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("traces", "must be an object"),
        ({}, "needs a torch_profiler_dir"),
        ({"torch_profiler_dir": "s3://bucket"}, "a folder on the worker's host"),
        ({"torch_profiler_dir": "/dev/null/traces"}, "cannot write in torch_profiler_dir"),
        ({"profiler": "cuda"}, "profiler must be torch"),
        ({"max_iterations": -1}, "max_iterations must be a whole number"),
        ({"delay": 1}, "has no key 'delay'"),
    ],
)
def test_bad_settings_are_refused_at_start(tiny_model, config, message):
    with pytest.raises(BatonError, match=message):
        LLM(tiny_model, profiler_config=config)
