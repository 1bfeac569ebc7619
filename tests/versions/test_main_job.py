"""The default fleet as people use it. test_environments.py also runs this at other versions."""

import json
import subprocess

import anthropic
import pytest
from pydantic import BaseModel, Field

from baton import LLM, SamplingParams
from baton.config.engine import ModelChoice
from tests.support.fleet import BATON, serve

pytestmark = pytest.mark.full

MODEL = ModelChoice.model
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
GREEDY = {"model": MODEL, "temperature": 0}


class Place(BaseModel):
    city: str = Field(pattern="^(Paris|Rome)$")
    stars: int = Field(ge=1, le=5)


@pytest.fixture(scope="module")
def llm():
    return LLM(MODEL)


@pytest.fixture(scope="module")
def fleet(llm):  # which has compiled the kernels, once for both workers
    with serve() as fleet:
        yield fleet
        assert "Traceback" not in fleet.log
        assert "Warning: " not in fleet.log


def baton(*args, text=""):
    return subprocess.run([*BATON, *map(str, args)], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_library(llm):
    [result] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=7), use_tqdm=False)
    assert result.outputs[0].text == ANSWER


def test_a_chat_is_handed_off_and_streamed(fleet):
    with fleet.counting() as work:
        chunks = fleet.client.chat.completions.create(messages=QUESTION, max_tokens=7, stream=True, **GREEDY)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert (work["prefill-0"]["generated_tokens"], work["decode-0"]["generated_tokens"]) == (1, 6)
    assert work["decode-0"]["prompt_tokens_loaded"] == 32


def test_completions_responses_and_messages(fleet):
    assert fleet.complete("Monday, Tuesday, Wednesday,", max_tokens=2, temperature=0).choices[0].text == " Thursday,"
    with fleet.client.responses.stream(input=QUESTION, max_output_tokens=200, **GREEDY) as stream:
        assert stream.get_final_response().output_text.startswith(ANSWER)
    client = anthropic.Anthropic(base_url=fleet.url, api_key="unused", max_retries=0)
    assert (
        client.messages.create(messages=QUESTION, max_tokens=7, model=MODEL, extra_body=GREEDY).content[0].text
        == ANSWER
    )


def test_a_schema(fleet):
    [choice] = fleet.client.chat.completions.parse(messages=QUESTION, response_format=Place, **GREEDY).choices
    assert choice.message.parsed.city == "Paris"


def test_a_tool_call(fleet):
    tool = {"type": "function", "function": {"name": "visit", "parameters": Place.model_json_schema()}}
    reply = fleet.client.chat.completions.create(messages=QUESTION, tools=[tool], tool_choice="required", **GREEDY)
    [call, *_] = reply.choices[0].message.tool_calls
    assert (call.function.name, Place.model_validate_json(call.function.arguments).city) == ("visit", "Paris")


def test_a_refusal_the_openapi_document_and_the_metrics(fleet):
    status, reply = fleet.call("/v1/chat/completions", {"messages": QUESTION, "temperature": "warm"})
    assert (status, reply["error"]["param"]) == (400, "temperature")
    assert "/v1/chat/completions" in fleet.call("/openapi.json")[1]["paths"]
    assert any(name.startswith("baton_") for name in fleet.metrics())


def test_the_commands(fleet, tmp_path):
    assert baton("chat", "--url", fleet.url, text="Hello\n").strip()
    assert "decode-0" in baton("status", "--url", fleet.url)
    saved, plot = tmp_path / "result.json", tmp_path / "plot.png"
    sizes = "--num-prompts", 2, "--random-input-len", 20, "--random-output-len", 3
    baton("bench", "serve", "--url", fleet.url, *sizes, "--output-json", saved, "--plot", plot)
    assert json.loads(saved.read_text())["summary"]["output_tokens"] == 6
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", ["serve", "prefill", "decode", "router", "kvstore", "bench serve", "plan"])
def test_each_commands_help(command):
    assert f"baton {command}" in baton(*command.split(), "--help")
