"""Real clients with their default settings, on the real model. It was not trained for tools, so calls are forced."""

import asyncio
import json
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from huggingface_hub import snapshot_download
from pydantic import BaseModel

from baton import LLM
from baton.config.engine import ModelChoice
from tests.support.fleet import serve
from tests.support.turns import HERMES_TEMPLATE

MODEL = ModelChoice.model
QUESTION, WEATHER_QUESTION = "What is the capital of France? Answer in one sentence.", "What is the weather in Paris?"
FORECAST = "It is snowing."
City = Literal["Paris", "Oslo"]


class Capital(BaseModel):
    city: City
    is_in_europe: bool


class GetWeather(BaseModel):
    """Today's weather in a city."""

    city: City


def get_weather(city: City) -> str:
    """Today's weather in a city."""
    return FORECAST


def ask(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The model's own defaults are made greedy and short-winded, since clients send no temperature and no limit."""

    folder = tmp_path_factory.mktemp("model")
    files = ["config.json", "tokenizer*.json", "model.safetensors"]
    for path in Path(snapshot_download(MODEL, allow_patterns=files)).iterdir():
        (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "generation_config.json").write_text('{"temperature": 0, "repetition_penalty": 1.1}')
    flags = "--enable-auto-tool-choice", "--enable-prefix-caching", "--trust-remote-code", "--max-model-len", 512
    LLM(folder, dtype="float32", max_model_len=512)  # compiles the kernels once, rather than in each worker
    with serve(
        folder, "--dtype", "float32", "--served-model-name", MODEL, "--chat-template", HERMES_TEMPLATE, *flags
    ) as fleet:
        yield fleet
        assert "Traceback" not in fleet.log
        assert fleet.log.count("has no effect") == 2
        assert fleet.total("prompt_tokens_loaded", "decode")


def test_openai_chat(fleet):
    chat = fleet.client.chat.completions
    text = chat.create(model=MODEL, messages=ask(QUESTION)).choices[0].message.content
    assert "Paris" in text
    with chat.stream(model=MODEL, messages=ask(QUESTION)) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == text
    assert chat.parse(model=MODEL, messages=ask(QUESTION), response_format=Capital).choices[0].message.parsed.city

    options = {"model": MODEL, "tools": [openai.pydantic_function_tool(GetWeather)]}
    message = chat.parse(**options, messages=ask(WEATHER_QUESTION), tool_choice="required").choices[0].message
    assert message.tool_calls[0].function.parsed_arguments == GetWeather(city="Paris")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": FORECAST}
    assert chat.create(**options, messages=[*ask(WEATHER_QUESTION), message, result]).choices[0].message.content


def test_openai_responses(fleet):
    responses = fleet.client.responses
    text = responses.create(model=MODEL, input=QUESTION).output_text
    assert "Paris" in text
    with responses.stream(model=MODEL, input=QUESTION) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == text
        assert stream.get_final_response().usage.input_tokens_details.cached_tokens
    assert responses.parse(model=MODEL, input=QUESTION, text_format=Capital).output_parsed.city

    options = {"model": MODEL, "tools": [openai.pydantic_function_tool(GetWeather)]}
    choice = {"type": "function", "name": "GetWeather"}
    [call] = responses.parse(**options, input=WEATHER_QUESTION, tool_choice=choice).output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    assert responses.parse(**options, input=[*ask(WEATHER_QUESTION), call, result]).output_text


@pytest.mark.full
def test_langchain(fleet):
    from langchain_core.tools import tool  # here, since every test process would spend seconds on these
    from langchain_openai import ChatOpenAI

    llm, weather = ChatOpenAI(base_url=f"{fleet.url}/v1", api_key="unused", model=MODEL), tool(get_weather)
    text = llm.invoke(QUESTION).content
    assert "Paris" in text
    assert "".join(chunk.content for chunk in llm.stream(QUESTION)) == text
    assert llm.with_structured_output(Capital).invoke(QUESTION).city

    message = llm.bind_tools([weather], tool_choice="get_weather").invoke(WEATHER_QUESTION)
    assert [call["args"] for call in message.tool_calls] == [{"city": "Paris"}]
    assert llm.bind_tools([weather]).invoke([WEATHER_QUESTION, message, weather.invoke(message.tool_calls[0])]).content


@pytest.mark.full
def test_openai_agents(fleet):
    import agents

    agents.set_tracing_disabled(True)

    async def scenario():
        async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                "Guide", instructions="You are a helpful assistant.", model=agents.OpenAIResponsesModel(MODEL, client)
            )
            text = (await agents.Runner.run(agent, QUESTION)).final_output
            assert "Paris" in text
            events = agents.Runner.run_streamed(agent, QUESTION).stream_events()
            raw = [event.data async for event in events if event.type == "raw_response_event"]
            assert "".join(event.delta for event in raw if event.type == "response.output_text.delta") == text
            assert (await agents.Runner.run(agent.clone(output_type=Capital), QUESTION)).final_output.city

            settings, tools = agents.ModelSettings(tool_choice="get_weather"), [agents.function_tool(get_weather)]
            forecaster = agent.clone(tools=tools, model_settings=settings)
            result = await agents.Runner.run(forecaster, WEATHER_QUESTION)
            assert FORECAST in [item.output for item in result.new_items if item.type == "tool_call_output_item"]
            assert result.final_output

    asyncio.run(scenario())


def test_anthropic(fleet):
    messages, options = (
        anthropic.Anthropic(base_url=fleet.url, api_key="unused").messages,
        {"model": MODEL, "max_tokens": 64},
    )
    text = messages.create(**options, messages=ask(QUESTION)).content[0].text
    assert "Paris" in text
    with messages.stream(**options, messages=ask(QUESTION)) as stream:
        assert "".join(stream.text_stream) == text
    assert messages.parse(**options, messages=ask(QUESTION), output_format=Capital).parsed_output.city

    options["tools"] = [{"name": "get_weather", "input_schema": GetWeather.model_json_schema()}]
    choice = {"type": "tool", "name": "get_weather"}
    reply = messages.create(**options, messages=ask(WEATHER_QUESTION), tool_choice=choice)
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": FORECAST}
    history = [*ask(WEATHER_QUESTION), {"role": "assistant", "content": reply.content}, *ask([result])]
    assert messages.create(**options, messages=history).content[0].text


@pytest.mark.full
def test_an_anthropic_answer_that_reaches_the_end_of_the_context(fleet):
    body = {"messages": ask("Count on: " + "1" * 470), "max_tokens": 32000, "ignore_eos": True}
    reply = fleet.call("/v1/messages", body)[1]
    assert (reply["stop_reason"], sum(reply["usage"].values())) == ("model_context_window_exceeded", 512)
