"""The makers' own clients talk to llama.cpp through the recorder. What they were told judges the recording."""

import pytest

from tests.record.recorder import recorder

pytestmark = pytest.mark.servers

ASK = [{"role": "user", "content": "Name a colour."}]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_official_clients_work_through_the_recorder_and_each_call_has_its_real_length(llamacpp, tmp_path):
    import anthropic
    import openai

    key = "dummy-key-0123456789"
    with recorder(llamacpp, tmp_path / "calls.jsonl") as proxy:
        client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=key, max_retries=0)
        claude = anthropic.Anthropic(base_url=proxy.url, api_key=key, max_retries=0)
        assert [model.id for model in client.models.list()] == ["smol"]
        chat = {"model": "smol", "messages": ASK, "max_tokens": 12, "extra_body": {"temperature": 0}}
        response = {"model": "smol", "input": ASK, "max_output_tokens": 12, "temperature": 0}
        *_, last = client.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True})
        *_, completed = client.responses.create(**response, stream=True)
        with claude.messages.stream(**chat) as stream:
            message = stream.get_final_message()
        told = [
            ("chat", last.usage.completion_tokens),
            ("responses", completed.response.usage.output_tokens),
            ("messages", message.usage.output_tokens),
            ("chat", client.chat.completions.create(**chat).usage.completion_tokens),
            ("responses", client.responses.create(**response).usage.output_tokens),
            ("messages", claude.messages.create(**chat).usage.output_tokens),
            (
                "completions",
                client.completions.create(model="smol", prompt="One, two,", max_tokens=4).usage.completion_tokens,
            ),
        ]
        uncounted = client.chat.completions.create(**chat, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in uncounted)
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "word " * 3000}])
        *counted, plain, refused = proxy.take(9)

    assert [(line["api"], line["usage"]["output_tokens"]) for line in counted] == told
    assert {line["usage"]["input_tokens"] for line in counted[:6]} == {last.usage.prompt_tokens}
    assert {line["error"] for line in counted} == {None}
    assert (plain["output_text"], refused["status"]) == (text, 400)
    assert key not in proxy.path.read_text()
