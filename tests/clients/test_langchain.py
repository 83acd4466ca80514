from typing import Literal

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel, ConfigDict

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    """Notes a capital."""

    model_config = ConfigDict(extra="forbid")
    city: Literal["Paris", "Lima"]


@pytest.fixture(params=["chat", "responses", "huggingface"])
def model(request, server):
    if request.param == "huggingface":
        return ChatHuggingFace(llm=HuggingFaceEndpoint(endpoint_url=server.url, max_new_tokens=60, temperature=0.01))
    options = {"model": "any", "api_key": "none", "temperature": 0, "max_tokens": 60, "stream_usage": True}
    return ChatOpenAI(base_url=f"{server.url}/v1", use_responses_api=request.param == "responses", **options)


def test_chat_and_its_stream(model):
    whole = model.invoke(QUESTION)
    assert "Paris" in whole.text and whole.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == whole.text


def test_structured_output(model):
    answer = model.with_structured_output(Capital, method="json_schema").invoke(QUESTION)
    assert Capital.model_validate(answer).city == "Paris"


def test_a_forced_call_and_its_result(model):
    turn = model.bind_tools([Capital], tool_choice="Capital").invoke(QUESTION)
    assert turn.tool_calls and all(Capital.model_validate(call["args"]) for call in turn.tool_calls)
    results = [ToolMessage("Noted.", tool_call_id=call["id"]) for call in turn.tool_calls]
    assert model.invoke([HumanMessage(QUESTION), turn, *results]).text


def test_plain_completions(server):
    prompt = "The capital of France is"
    native = HuggingFaceEndpoint(endpoint_url=server.url, max_new_tokens=4, top_k=1)
    compatible = OpenAI(base_url=f"{server.url}/v1", model="any", api_key="none", max_tokens=4, temperature=0)
    texts = {text for llm in (native, compatible) for text in (llm.invoke(prompt), "".join(llm.stream(prompt)))}
    assert len(texts) == 1 and "Paris" in texts.pop()
