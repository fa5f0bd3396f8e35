"""Unmodified third-party clients on the chat, responses and TGI routes."""

import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from langchain_openai import ChatOpenAI, OpenAI

from tests.support.constraints import SCHEMA, fits_schema

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "What is a cat?"}]
PROMPT = "User: What is a cat?\nAssistant:"


class Animal(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=8)
    furry: bool


@pytest.fixture(scope="module")
def text(trained_api):
    return trained_api.choice(PROMPT, temperature=0, max_tokens=4, ignore_eos=True)["text"]


@pytest.fixture
def connection(trained_api, trained_folder):
    return {"base_url": f"{trained_api.url}/v1", "api_key": "none", "model": trained_folder.name}


def test_the_openai_sdk(connection, text):
    asked = {"model": connection.pop("model"), "messages": MESSAGES, "temperature": 0}
    with openai.OpenAI(**connection, max_retries=0) as client:
        chat = client.chat.completions
        [choice] = chat.create(**asked, max_completion_tokens=4, logprobs=True).choices
        assert choice.message.content == text.strip()
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == text
        with chat.stream(**asked, max_tokens=4, stream_options={"include_usage": True}) as stream:
            final = stream.until_done().current_completion_snapshot
        assert (final.choices[0].message.content, final.usage.completion_tokens) == (
            text.strip(),
            4,
        )
        assert isinstance(
            chat.parse(**asked, response_format=Animal).choices[0].message.parsed, Animal
        )
        tools = [openai.pydantic_function_tool(Animal)]
        [choice] = chat.parse(**asked, tools=tools, tool_choice="required").choices
        assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Animal)
        reply = client.responses.create(
            model=asked["model"], input=MESSAGES, temperature=0, max_output_tokens=4
        )
        assert reply.output_text == text.strip()


def test_langchain(connection, text):
    chat = ChatOpenAI(**connection, temperature=0, max_tokens=4)
    assert chat.invoke(MESSAGES).content == text.strip()
    assert "".join(chunk.content for chunk in chat.stream(MESSAGES)) == text.strip()
    assert isinstance(
        ChatOpenAI(**connection).with_structured_output(Animal).invoke("A cat"), Animal
    )
    assert OpenAI(**connection, temperature=0, max_tokens=4).batch([PROMPT] * 2) == [text] * 2


def test_hugging_faces_inference_client(trained_api, text):
    client = InferenceClient(trained_api.url, token="none")
    asked = {"prompt": PROMPT, "max_new_tokens": 4, "return_full_text": False}
    assert client.text_generation(**asked) == text
    assert "".join(client.text_generation(**asked, stream=True)) == text
    assert client.text_generation(**asked, details=True).details.generated_tokens == 4
    *_, last = client.text_generation(**asked, details=True, stream=True)
    assert (last.generated_text, last.details.finish_reason) == (text, "length")
    shaped = asked | {"max_new_tokens": 80, "grammar": {"type": "json", "value": SCHEMA}}
    assert fits_schema(client.text_generation(**shaped))
    with pytest.raises(ValidationError, match="max_new_tokens"):
        client.text_generation(PROMPT, max_new_tokens=9999)

    reply = client.chat_completion(MESSAGES, max_tokens=4, temperature=0)
    assert reply.choices[0].message.content == text.strip()
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    assert fits_schema(
        client.chat_completion(MESSAGES, response_format=shape).choices[0].message.content
    )
