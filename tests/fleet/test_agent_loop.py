"""An openai-agents loop on a real model that chooses for itself to call a tool. Its template has no place for tools."""

import asyncio

import openai
import pytest
from huggingface_hub import snapshot_download

from tests.support.fleet import Router

pytestmark = pytest.mark.full

MODEL, SEEDS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", range(10)
FORECAST, STATUS = "It is snowing, at -7 degrees.", '{"status": "shipped", "carrier": "Pelican Post"}'


def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return FORECAST if "Paris" in city else "No such city."


def track_order(order_id: int) -> str:
    """The status and the carrier of an order."""
    return STATUS if order_id == 5821 else "No such order."


@pytest.fixture(scope="module")
def fleet():
    snapshot_download(MODEL, allow_patterns=["*.safetensors"])  # 3.4 GB, which may take longer than a start is given
    with Router("serve", MODEL) as fleet:
        fleet.wait_for_log("Baton is ready")
        yield fleet


@pytest.mark.parametrize(
    ("question", "result", "fact"),
    [("What is the weather in Paris?", FORECAST, "snow"), ("Who is delivering my order 5821?", STATUS, "pelican")],
    ids=["weather", "order"],
)
def test_an_agent_calls_its_tool_and_uses_the_result(fleet, question, result, fact):
    """At the default temperature of 1 it only sometimes does. With `-s`, this prints how often."""
    import agents  # here, since every test process would spend seconds on it

    agents.set_tracing_disabled(True)

    async def succeeds(client, **settings):
        agent = agents.Agent(
            "Guide",
            instructions="You are a helpful assistant.",
            model=agents.OpenAIResponsesModel(MODEL, client),
            model_settings=agents.ModelSettings(max_tokens=64, **settings),
            tools=[agents.function_tool(get_weather), agents.function_tool(track_order)],
        )
        try:
            run = await agents.Runner.run(agent, question, max_turns=3)
        except agents.AgentsException as error:
            print(settings, repr(error))
            return False
        results = [item.output for item in run.new_items if item.type == "tool_call_output_item"]
        print(settings, results, repr(run.final_output))
        return result in results and fact in run.final_output.lower()

    async def scenario():
        async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="unused", max_retries=0) as client:
            sampled = (succeeds(client, extra_body={"seed": seed}) for seed in SEEDS)
            return await asyncio.gather(succeeds(client, temperature=0), *sampled)

    greedy, *sampled = asyncio.run(scenario())
    print(f"{sum(sampled)} of {len(sampled)} sampled loops succeeded")
    assert greedy
    assert any(sampled)
