"""The simulated Gemini refuses what the real one is documented or reported to refuse."""

import pytest

from proxy.simulator import Client

ASK = {"role": "user", "parts": [{"text": "Go."}]}
SAID = {"role": "model", "parts": [{"text": "Yes."}]}
RESULT = {"role": "user", "parts": [{"functionResponse": {"name": "bash", "response": {}}}]}


def called(signature="skip_thought_signature_validator"):
    return {"role": "model", "parts": [{"functionCall": {"name": "bash"}, "thoughtSignature": signature}]}


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        ([ASK, called(), RESULT], ""),
        ([ASK, called(None), RESULT, SAID, ASK], ""),
        ([ASK, called(None), RESULT], "missing a thought_signature"),
        ([ASK, called("b3RoZXI="), RESULT], "Corrupted thought signature"),
        ([called(), RESULT], "function call turn comes immediately after"),
        ([ASK, SAID, RESULT], "function response turn comes immediately after"),
        ([ASK, called(), ASK], "number of function response parts"),
        ([ASK, SAID], "ending with a model turn"),
        ([ASK | {"role": "assistant"}], "valid role"),
        ([{"role": "user", "content": "Go."}], 'Unknown name "content"'),
        ([{"role": "user", "parts": []}], "must not be empty"),
        ([{"role": "user", "parts": [{"text": ""}]}], "one initialized field"),
    ],
)
async def test_a_history_is_taken_or_refused(provider, contents, fault):
    async with Client(provider.url, "gemini") as client:
        error = (await client.post({"contents": contents})).error
    assert fault in error and bool(error) == bool(fault)
