import openai
import pytest


def test_an_ambiguous_grammar_is_refused_with_the_cause_beside_a_stream_that_goes_on(fleet, colocated):
    params = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    stream = fleet.complete([5], stream=True, **params)
    with pytest.raises(openai.BadRequestError, match=r"budget of CPU time.*ambiguous") as caught:
        fleet.complete("Hi", guided_grammar="start: e\ne: e e | /[a-z ]/", n=4, min_tokens=999, max_tokens=999)
    assert caught.value.code == "invalid_grammar"
    assert "".join(chunk.choices[0].text for chunk in stream) == colocated([5], **params)[0].text
