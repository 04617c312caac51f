"""Agent frameworks and routers, given only a URL and a key. Replies are greedy, so that they can be checked."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

QUESTION = "What is the capital of France?"
TOO_LONG = [{"role": "user", "content": "word " * 9000}]


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture(autouse=True)
def environment(smollm2, monkeypatch):
    """The frameworks are imported after this, since some read it as they load."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{smollm2.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", smollm2.key)
    # They would otherwise send traces to their makers, and fetch a list of prices.
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


def test_the_default_agent_of_openai_agents_answers_streams_and_calls_a_tool():
    from agents import Agent, ModelSettings, Runner, function_tool

    asked = []

    @function_tool
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"It is 17 degrees in {city}."

    async def run():
        greedy = {"temperature": 0, "max_tokens": 40}
        agent = Agent(name="guide", model="smollm2", model_settings=ModelSettings(**greedy))
        assert "Paris" in (await Runner.run(agent, QUESTION)).final_output
        streamed = Runner.run_streamed(agent.clone(output_type=Capital), QUESTION)
        assert len([event async for event in streamed.stream_events()]) > 9
        assert streamed.final_output == Capital(city="Paris")
        forced = agent.clone(tools=[weather], model_settings=ModelSettings(**greedy, tool_choice="weather"))
        result = await Runner.run(forced, "How warm is it in Oslo?")
        assert asked[0] == "Oslo" and len(result.raw_responses) > 1

    asyncio.run(run())


def test_the_default_agent_of_pydantic_ai_answers_streams_and_gives_typed_output():
    from pydantic_ai import Agent

    async def run():
        agent = Agent("openai:smollm2", model_settings={"temperature": 0, "max_tokens": 40})
        first = await agent.run(QUESTION)
        async with agent.run_stream(QUESTION) as streamed:
            assert "Paris" in first.output and await streamed.get_output() == first.output
        once = {"parallel_tool_calls": False}
        typed = await agent.run(
            QUESTION, message_history=first.all_messages(), output_type=Capital, model_settings=once
        )
        assert isinstance(typed.output, Capital)

    asyncio.run(run())


def test_litellm_raises_its_own_overflow_error(smollm2):
    import litellm

    for model, base in (("openai/smollm2", "/v1"), ("hosted_vllm/smollm2", "/v1"), ("anthropic/smollm2", "")):
        request = {"model": model, "api_base": smollm2.url + base, "api_key": smollm2.key, "max_tokens": 12}
        reply = litellm.completion(**request, messages=[{"role": "user", "content": QUESTION}], temperature=0)
        assert "Paris" in reply.choices[0].message.content
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(**request, messages=TOO_LONG)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_raises_its_own_overflow_error(use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="smollm2", temperature=0, max_tokens=12, use_responses_api=use_responses_api)
    assert "Paris" in model.invoke(QUESTION).text
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)
