"""Refusals that Pleat does not recognise, and checkpoints that a provider has refused."""

import json

import pytest
from aiohttp import web

from proxy.simulator import coding_run
from proxy.simulator.backends import images_in
from tests.support.histories import agent_run, assistant, compactions, play, user
from tests.support.screenshots import take_screenshots


def refuse(provider, when, error=None, status=400):
    async def refusing(request, received):
        if when(received):
            return web.json_response(
                {"error": error or {"message": "Upstream said no (E4012)."}}, status=status
            )
        return None

    provider.intercept = refusing


def refused(provider):
    return [call for call in provider.calls if call.status != 200]


@pytest.mark.parametrize("status", [400, 413])
@pytest.mark.parametrize("first_turn", [0, 40])
async def test_a_smaller_try_that_works_teaches_a_limit(start_proxy, provider, status, first_turn):
    refuse(provider, lambda received: received.tokens > 7000, status=status)
    await play(await start_proxy(summarizer="none"), agent_run(70), start=first_turn)
    # With nothing to go by, the first guess is too high. A 413 is first put down to bytes, here wrongly.
    # A 400 is first tried again as it is, and its limit binds only when a second call has met it.
    most = {(400, 0): 4, (400, 40): 8, (413, 0): 1, (413, 40): 3}[status, first_turn]
    assert 1 <= len(refused(provider)) <= most


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_one_passing_400_changes_no_request(start_proxy, provider, api):
    refuse(provider, lambda received: received.number == 12, {"message": "Provider returned error"})
    proxy, run = await start_proxy(), coding_run(30, thinking=True)
    client, provider.script = await proxy.client(api), run.script
    sent = [(await client.send(history, run.tools)).sent for history in run.histories()]
    assert [call.raw for call in provider.calls if call.status == 200] == sent


async def test_a_guess_from_one_call_binds_no_other_history(start_proxy, provider):
    refuse(provider, lambda received: received.number <= 2)
    proxy = await start_proxy(summarizer="none")
    assert (await proxy.chat(agent_run(20))).headers["x-pleat-compaction"].startswith("compacted")
    assert (await proxy.chat(agent_run(30, "Another job."))).headers["x-pleat-compaction"].startswith("none")


def events(*payloads):
    body = "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads)
    return web.Response(text=body, content_type="text/event-stream")


FULL = {"index": 0, "finish_reason": "model_context_window_exceeded"}
TOO_LONG = {"error": {"message": "Your input exceeds the context window of this model."}}
OVERFLOWS = {
    "first event": (True, lambda: events({"error": {"message": "Entrada demasiado grande (E77)."}})),
    "error in a 200": (False, lambda: web.json_response({"error": {"message": "Entrada demasiado grande."}})),
    "finish reason": (False, lambda: web.json_response({"choices": [FULL | {"message": assistant("")}]})),
    "streamed finish reason": (
        True,
        lambda: events(
            {"choices": [{"index": 0, "delta": assistant("")}]}, {"choices": [FULL | {"delta": {}}]}
        ),
    ),
    "401": (False, lambda: web.json_response(TOO_LONG, status=401)),
    "403": (True, lambda: web.json_response(TOO_LONG, status=403)),
    "503": (False, lambda: web.json_response(TOO_LONG, status=503)),
}


@pytest.mark.parametrize("form", OVERFLOWS)
async def test_an_overflow_in_any_form_is_mended_on_the_call_that_meets_it(start_proxy, provider, form):
    stream, answer = OVERFLOWS[form]

    async def overflow(request, received):
        return answer() if received.tokens > 7000 else None

    provider.intercept = overflow
    responses = await play(await start_proxy(summarizer="none"), agent_run(40), stream=stream)
    assert all(b"Done." in response.data for response in responses) and compactions(responses)


@pytest.mark.parametrize(
    "answer",
    [
        lambda: web.json_response({"error": {"message": "This key was revoked."}}, status=401),
        lambda: web.json_response({"error": {"message": "Not in your region."}}, status=403),
        lambda: events({"error": {"type": "overloaded_error", "message": "Overloaded"}}),
        lambda: events({"choices": [{"index": 0, "delta": assistant("Some")}]}, {"choices": [FULL]}),
    ],
)
async def test_what_is_no_overflow_reaches_the_client_at_once(start_proxy, provider, answer):
    async def answering(request, received):
        return answer()

    provider.intercept = answering
    response = await (await start_proxy()).chat(agent_run(20), stream=True)
    assert (response.data, len(provider.calls)) == (answer().body, 1)


async def test_a_template_that_refuses_the_summarys_request_gets_the_transcript(start_proxy, provider):
    error = {"message": "Jinja Exception: Conversation roles must alternate."}
    refuse(provider, lambda received: received.purpose and "tools" in received.body, error, 500)
    responses = await play(await start_proxy(threshold=6000), agent_run(20))
    assert [call.status for call in provider.summaries[:2]] == [500, 200]
    assert "(summary" in compactions(responses)[0].headers["x-pleat-compaction"]


async def test_an_unknown_cap_on_images_does_not_narrow_the_window(start_proxy, provider):
    refuse(provider, lambda received: images_in(received.body) > 4)
    proxy = await start_proxy(summarizer="none")
    async for _, answer in take_screenshots(await proxy.client("responses"), provider, 14, 100_000):
        assert not answer.error
    assert len(refused(provider)) == 4  # two calls, each tried twice
    assert (await proxy.chat(agent_run(30))).headers["x-pleat-compaction"].startswith("none")


@pytest.mark.parametrize("status", [400, 413])
async def test_a_smaller_try_that_fails_leaves_no_trace(start_proxy, provider, status):
    refuse(provider, lambda received: "user" in received.body, status=status)
    proxy, history = await start_proxy(summarizer="none"), agent_run(20)
    response = await proxy.chat(history, user="banned")
    assert (response.status, len(provider.calls)) == (
        status,
        2 if status == 413 else 3,
    ) and b"E4012" in response.data
    assert (await proxy.chat(history)).status == 200
    assert provider.calls[-1].body["messages"] == history


@pytest.mark.parametrize(
    ("passed_turns", "turns", "error"),
    [
        (20, 15, None),
        (0, 0, None),
        (0, 15, {"message": "No such thing.", "param": "tools[0].type"}),
        (0, 15, {"message": "Your prompt was flagged by our content policy."}),
        (0, 15, {"message": "messages[3]: an image could not be read."}),
    ],
)
async def test_no_smaller_try_where_size_is_not_the_cause(start_proxy, provider, passed_turns, turns, error):
    proxy = await start_proxy()
    await proxy.chat(agent_run(passed_turns))
    refuse(provider, lambda received: True, error)
    assert (await proxy.chat(agent_run(turns))).status == 400
    assert len(provider.calls) == 2


def is_compacted(received):
    return not received.purpose and b"call_0_0" not in received.raw


@pytest.mark.parametrize("error", [None, {"message": "messages[1]: this cannot stand here."}])
async def test_a_refused_checkpoint_is_never_sent_again(start_proxy, provider, store_settings, error):
    refuse(provider, is_compacted, error)
    settings = {"threshold": 4000, "summarizer": "none", "database": store_settings.database}
    first, replica = await start_proxy(**settings), await start_proxy(**settings)
    assert (await first.chat(agent_run(14))).status == 200
    tries = len(refused(provider))
    assert 2 <= tries <= 4
    await first.stop()
    for proxy in (replica, await start_proxy(**settings)):
        for turns in (14, 15, 16):
            assert (await proxy.chat(agent_run(turns))).status == 200
    assert len(refused(provider)) == tries
    provider.intercept = None
    assert (await replica.chat(agent_run(32))).headers["x-pleat-compaction"].startswith("compacted")


async def test_a_checkpoint_in_use_is_given_up_only_if_the_original_passes(start_proxy, provider):
    proxy, replica = await start_proxy(summarizer="none"), await start_proxy(summarizer="none")
    await proxy.chat(agent_run(14), headers={"x-pleat-compact": "force"})
    orphan = {"role": "tool", "tool_call_id": "nobody", "content": "?"}
    assert (await proxy.chat([*agent_run(15), orphan])).status == 400
    assert (await replica.chat(agent_run(15))).headers["x-pleat-compaction"].startswith("reused")

    refuse(provider, is_compacted, {"message": "messages[1]: this cannot stand here."})
    assert (await proxy.chat(agent_run(16))).status == 200
    before = len(provider.calls)
    assert (await replica.chat(agent_run(17))).status == 200
    assert len(provider.calls) == before + 1


async def test_an_outage_is_no_verdict_on_a_new_checkpoint(start_proxy, provider):
    proxy, history = await start_proxy(threshold=4000, summarizer="none"), agent_run(14)
    for status, error in ((500, None), (429, None), (400, {"message": "Unsupported parameter: 'seed'."})):
        refuse(provider, lambda received: True, error, status)
        assert (await proxy.chat(history)).status == status
    provider.intercept = None
    assert (await proxy.chat(history)).headers["x-pleat-compaction"].startswith("reused")
    assert len({json.dumps(call.body) for call in provider.calls}) == 1


async def test_with_compaction_off_a_refusal_is_only_relayed(start_proxy, provider):
    refuse(provider, lambda received: True, status=413)
    response = await (await start_proxy()).chat([user("Hi " * 5000)], headers={"x-pleat-compact": "off"})
    assert (response.status, len(provider.calls)) == (413, 1)
