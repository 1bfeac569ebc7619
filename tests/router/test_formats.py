import json
import math
from types import SimpleNamespace

from baton import SamplingParams
from baton.core.request import Finish, Output, TokenLogprobs
from baton.text.answer import Answer
from baton_router.api.choices import StreamOptions
from baton_router.api.routes.chat import ChatWriter
from baton_router.api.routes.completions import CompletionBody, CompletionWriter


def test_minus_infinity_is_valid_json(tiny_tokenizer):
    answer, model = Answer(tiny_tokenizer, SamplingParams()), SimpleNamespace(name="", tokenizer=tiny_tokenizer)
    answer.push(Output(0, [50], [TokenLogprobs(-math.inf, 2, [(51, 0.0), (52, -math.inf)])], Finish.LENGTH))
    for writer in (ChatWriter(model, StreamOptions()), CompletionWriter(CompletionBody(prompt=""), model)):
        assert "-9999.0" in json.dumps(writer.choice(0, answer), allow_nan=False)
