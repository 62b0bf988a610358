"""Pleat keeps no stream silent, and no agent waiting behind a summary."""

import asyncio

import anthropic
import openai
import pytest
from aiohttp import web

from proxy.history.message import Message, Role
from proxy.simulator import APIS, Backend, ScriptedReply, request_body, stand_in_summary
from tests.support.histories import agent_run, compactions, play, prose, tool_turn
from tests.support.proxy import KEY

PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
PING = {"chat": b": busy\n\n", "messages": b'event: ping\ndata: {"type": "ping"}\n\n'}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("proxy.server.heartbeat.BEAT_SECONDS", 0.1)
    monkeypatch.setattr("proxy.upstream.failures.BACKOFF_SECONDS", (0.001, 0.002, 0.004))


def dialogue(api, turns=12, words=400):
    said = [Message((Role.USER, Role.ASSISTANT)[at % 2], (prose(words, at),)) for at in range(2 * turns + 1)]
    return request_body(api, said)


def open_stream(proxy, api, body, **headers):
    headers |= KEY | {"anthropic-version": "2023-06-01"}
    return proxy.http.post(f"{proxy.url}/{PATHS[api]}", json=body | {"stream": True}, headers=headers)


def hold_summaries(provider, answer=lambda: None):
    release = asyncio.Event()

    async def intercept(request, received):
        return (await release.wait() and None) if received.purpose else answer()

    provider.intercept = intercept
    return release


async def through_sdk(proxy, api, release):
    """The reply's text by the SDK's own stream helper. The summary comes once the SDK has heard something."""
    body = dialogue(api)
    if api == "messages":
        client = anthropic.AsyncAnthropic(base_url=proxy.origin, api_key="made-up-key")
        async with client, client.messages.stream(**body) as stream:
            release.set()
            return await stream.get_final_text()
    client = openai.AsyncOpenAI(base_url=proxy.url, api_key="made-up-key")
    async with (
        client,
        (client.chat.completions if api == "chat" else client.responses).stream(**body) as stream,
    ):
        release.set()
        if api == "chat":
            return (await stream.get_final_completion()).choices[0].message.content
        return (await stream.get_final_response()).output_text


@pytest.mark.parametrize("api", APIS)
async def test_an_sdk_hears_something_while_its_call_waits_for_a_summary(start_proxy, provider, api):
    proxy = await start_proxy(threshold=4000)
    assert await through_sdk(proxy, api, hold_summaries(provider)) == "Done."
    assert proxy.checkpoints()[0].method == "summary"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "refusal",
    [
        lambda: web.json_response({"error": {"message": "No such region.", "code": 403}}, status=403),
        lambda: web.Response(text="<html>No such region.</html>", status=404),
    ],
    ids=["json", "html"],
)
async def test_an_error_after_a_beat_is_raised_by_the_sdk(start_proxy, provider, api, refusal):
    proxy = await start_proxy(threshold=4000)
    with pytest.raises((openai.APIError, anthropic.APIError), match="No such region"):
        await through_sdk(proxy, api, hold_summaries(provider, refusal))
    assert [row.outcome for row in proxy.rows("client")] == ["error"]


async def test_an_upstream_that_is_gone_after_a_beat_is_raised_too(start_proxy, provider):
    proxy, release = await start_proxy(threshold=4000), asyncio.Event()

    async def hang_up(request, received):
        await release.wait()
        if not received.purpose:
            request.transport.abort()

    provider.intercept = hang_up
    with pytest.raises(openai.APIError, match="no answer from its upstream"):
        await through_sdk(proxy, "chat", release)


async def test_what_the_sdk_would_have_retried_is_retried_for_it(start_proxy, provider):
    refusals = [web.Response(status=529), web.Response(status=429)]
    proxy = await start_proxy(threshold=4000)
    release = hold_summaries(provider, lambda: refusals.pop() if refusals else None)
    assert await through_sdk(proxy, "messages", release) == "Done."
    assert sorted(row.error_class for row in proxy.rows("attempt")) == ["rate_limit", "service"]


async def test_beats_go_on_and_codex_gets_them_as_events(start_proxy, provider):
    proxy, release = await start_proxy(threshold=4000), hold_summaries(provider)
    async with open_stream(proxy, "responses", dialogue("responses"), originator="codex_exec") as reply:
        for _ in range(3):
            assert (await reply.content.readuntil(b"\n\n")).startswith(b"event: keepalive")
        release.set()
        assert b"response.completed" in await reply.read()


async def test_a_browser_gets_the_providers_headers_and_waits_only_one_beat(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    hold_summaries(provider)
    async with asyncio.timeout(20), open_stream(proxy, "chat", dialogue("chat"), origin="http://a") as reply:
        assert "x-request-id" in reply.headers and "(digest" in reply.headers["x-pleat-compaction"]


async def test_a_provider_that_is_slow_by_itself_keeps_its_status(start_proxy, provider, monkeypatch):
    monkeypatch.setattr("proxy.server.heartbeat._NEGLIGIBLE_SHARE", 100)

    async def late(request, received):
        await asyncio.sleep(0.4)
        return web.Response(status=429)

    provider.intercept = late
    async with open_stream(await start_proxy(), "chat", dialogue("chat", 0, 5)) as reply:
        assert reply.status == 429


@pytest.mark.parametrize("api", APIS)
async def test_a_held_stream_reaches_the_client_in_time_and_as_it_was_sent(
    start_proxy, provider, monkeypatch, api
):
    monkeypatch.setattr("proxy.server.heartbeat._NEGLIGIBLE_SHARE", 1000)
    heard, sent = asyncio.Event(), []

    async def pings_first(request, received):
        sent.extend([PING[api]] if api in PING else [])
        sent.extend((await provider.render(received)).chunks)
        response = web.StreamResponse(headers={"content-type": "text/event-stream", "x-theirs": "1"})
        await response.prepare(request)
        await response.write(sent[0])
        await heard.wait()
        await response.write_eof(b"".join(sent[1:]))
        return response

    provider.intercept = pings_first
    proxy = await start_proxy(context_window=22_000, summarizer="none")
    body = dialogue(api, 0, 14_000) | ({"stream_options": {"include_usage": True}} if api == "chat" else {})
    async with asyncio.timeout(20), open_stream(proxy, api, body) as reply:
        first = await reply.content.readuntil(b"\n\n")
        heard.set()
        assert first + await reply.read() == b"".join(sent) and "x-theirs" in reply.headers


async def test_an_overflow_after_pings_that_the_client_has_had_is_still_mended(start_proxy, provider):
    heard = asyncio.Event()

    async def late_overflow(request, received):
        if provider.calls[1:]:
            return None
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(PING["chat"])
        await heard.wait()
        await response.write_eof(b'data: {"error": {"message": "maximum context length is 9000 tokens"}}\n\n')
        return response

    provider.intercept = late_overflow
    proxy = await start_proxy(summarizer="none")
    async with open_stream(proxy, "chat", dialogue("chat", 20) | {"model": "unlisted"}) as reply:
        await reply.content.readuntil(PING["chat"])
        heard.set()
        rest = await reply.read()
    assert b"[DONE]" in rest and b"error" not in rest


async def test_only_the_model_that_refuses_it_is_not_asked_for_usage(start_proxy, provider):
    provider.backend = Backend(without_usage_option=["old"])
    proxy = await start_proxy()
    for model in ("old", "gpt-4o", "old"):
        assert (await proxy.chat(agent_run(0), model=model, stream=True)).status == 200
    asked = [(call.model, "stream_options" in call.body) for call in provider.calls]
    assert asked == [("old", True), ("old", False), ("gpt-4o", True), ("old", False)]


@pytest.mark.parametrize("said_by", ["the server", "a setting", "nobody"])
async def test_a_server_with_one_slot_writes_summaries_only_for_a_call_that_waits(
    start_proxy, provider, said_by
):
    async def props(request, received):
        slots = 1 if said_by == "the server" else 4
        return web.json_response({"total_slots": slots}) if request.path == "/props" else None

    provider.intercept = props
    one_slot = True if said_by == "a setting" else None
    proxy = await start_proxy(threshold="10k", context_window="100k", discover_window=True, one_slot=one_slot)
    history, in_background = agent_run(0), 0
    while not compactions(await play(proxy, history := history + tool_turn(len(history)), start=-1)):
        await proxy.summaries_done()
        in_background = len(provider.summaries)
    assert proxy.checkpoints()[0].method == "summary"
    assert in_background == (said_by == "nobody")


async def test_a_summary_that_is_too_late_gives_up_the_only_slot(start_proxy, provider):
    async def takes_for_ever(received):
        await asyncio.Future()

    provider.one_slot, provider.summary_script = True, takes_for_ever
    proxy = await start_proxy(threshold="5k", one_slot=True, summary_wait_seconds=0.5)
    assert (await proxy.chat(agent_run(20))).status == 200
    assert [row.outcome for row in proxy.rows("summary")] == ["partial"]


async def test_one_slow_reply_does_not_end_a_summary(start_proxy, provider):
    answered = asyncio.Event()

    async def after_the_slow_reply(received):
        await answered.wait()
        return stand_in_summary(received)

    async def slow(received):
        await asyncio.sleep(2)
        return ScriptedReply("Ok")

    provider.summary_script = after_the_slow_reply
    proxy = await start_proxy(threshold="5k", summary_wait_seconds=0.1)
    await proxy.chat(agent_run(20))
    provider.script = slow
    assert (await proxy.chat(agent_run(0), {"authorization": "Bearer another"})).status == 200
    answered.set()
    await proxy.summaries_done()
    assert [row.outcome for row in proxy.rows("summary")] == ["ok"]
