"""The large families' formats through a real router, on each API, streamed."""

import json

import pytest

from baton.checkpoint.files import open_checkpoint
from tests.router.test_replay import HELLO, by_chat
from tests.support import turns
from tests.support.replay import replaying
from tests.support.turns import CALLS, TOOLS, WEATHER
from tests.text.formats import FORMATS, with_tag_tokens
from tests.text.test_harmony import PREAMBLE, TEMPLATE, THOUGHT

pytestmark = pytest.mark.full

SCRIPTS = {
    name: ("{{ messages | tojson }}{{ tools }}" + clue, f"<think>Hm.</think>One moment.\n{calls}", CALLS)
    for name, (clue, calls) in FORMATS.items()
    if clue and name not in turns.FORMATS
}
_CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{json.dumps(CALLS[0][1])}"
SCRIPTS["harmony"] = (TEMPLATE, THOUGHT + PREAMBLE + _CALL, CALLS[:1])


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    return open_checkpoint(str(with_tag_tokens(tiny_model, tmp_path_factory.mktemp("tags"))), weights=False)


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_api_gets_reasoning_text_and_calls(checkpoint, name):
    template, script, calls = SCRIPTS[name]
    with replaying(checkpoint, "--chat-template", template) as replay:
        replay.say(script)
        reasoning, text, made, reason = whole = by_chat(replay.openai, False)
        assert (reasoning, text, reason) == ("Hm.", "One moment.", "tool_calls")
        assert [(called, json.loads(arguments)) for called, arguments in made] == calls
        assert by_chat(replay.openai, True) == whole

        tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
        with replay.openai.responses.stream(model="", input="hi", tools=tools) as stream:
            output = stream.get_final_response().output
        assert [item.type for item in output[:2]] == ["reasoning", "message"]
        assert [(item.name, item.arguments) for item in output[2:]] == made

        tools = [{"name": "weather", "input_schema": WEATHER}, {"name": "now", "input_schema": {}}]
        with replay.anthropic.messages.stream(model="", max_tokens=999, messages=HELLO, tools=tools) as stream:
            thought, said, *uses = stream.get_final_message().content
        assert (thought.thinking, said.text, [(use.name, use.input) for use in uses]) == (reasoning, text, calls)

        by_chat(replay.openai, False, tool_choice="required")
        assert "weather" in replay.worker.submits[-1].grammar
