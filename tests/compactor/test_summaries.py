"""Buying summaries: when, how, and what happens when that fails."""

import asyncio
import base64
import json

import pytest
from aiohttp import web

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Simulator, stand_in_summary
from tests.support.histories import agent_run, compactions, play, prose, tool_turn, tool_turns, user
from tests.support.proxy import eventually


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("proxy.upstream.failures.BACKOFF_SECONDS", (0.001, 0.002, 0.004))


def hold_summaries(provider):
    release = asyncio.Event()

    async def held(request, received):
        if received.purpose:
            await release.wait()

    provider.intercept = held
    return release


def answer_summaries(provider, status, error, headers=None):
    async def refuse(request, received):
        return (
            web.json_response({"error": error}, status=status, headers=headers) if received.purpose else None
        )

    provider.intercept = refuse


async def test_a_summary_is_prepared_in_the_background_from_the_cache(start_proxy, provider):
    proxy = await start_proxy(threshold="10k", models={"gpt-4o": {"price_as": "gpt-5"}})
    release, history = hold_summaries(provider), agent_run(0)
    note = ""
    while "a summary is being written" not in note:
        history += tool_turn(len(history))
        note = (await play(proxy, history, start=-1, temperature=0.2))[0].headers["x-pleat-compaction"]
    for _ in range(10):  # all go through while the summary is held
        history += tool_turn(len(history), "ok")
        assert not compactions(await play(proxy, history, start=-1))
    release.set()
    await proxy.summaries_done()
    while not compactions(await play(proxy, history, start=-1)):
        history += tool_turn(len(history))
    (summary,) = provider.summaries
    assert summary.usage.cache_read_tokens > 0.9 * summary.tokens
    assert (summary.body["tools"], summary.body["temperature"]) == (provider.calls[0].body["tools"], 0.2)
    assert summary.prompt.reply_limit_tokens >= 1000
    assert summary.reply.text.partition("## Topics")[0].strip() in provider.calls[-1].prompt.text


async def test_a_retry_joins_the_job_that_outlived_its_client(start_proxy, provider):
    proxy, release = await start_proxy(threshold=4000), hold_summaries(provider)
    first = asyncio.create_task(proxy.chat(agent_run(20)))
    await eventually(lambda: provider.summaries)
    first.cancel()
    retry = asyncio.create_task(proxy.chat(agent_run(20)))
    await asyncio.sleep(0.05)
    release.set()
    assert (await retry).headers["x-pleat-compaction"].startswith("compacted (summary")
    assert len(provider.summaries) == len(provider.calls) == 1


async def test_parallel_requests_share_one_summary_and_one_checkpoint(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    await asyncio.gather(*(proxy.chat(agent_run(20)) for _ in range(5)))
    assert (
        len(provider.summaries) == len(proxy.checkpoints()) == len({call.raw for call in provider.calls}) == 1
    )


async def test_a_history_three_times_the_window_is_summarized_in_capped_pieces(start_proxy, provider):
    provider.window_tokens = 6000
    proxy = await start_proxy(context_window=6000, summary_max_pieces=4)
    assert (await proxy.chat(agent_run(60))).headers["x-pleat-compaction"].startswith("compacted (summary")
    assert 2 <= len(provider.summaries) <= 4
    assert {call.status for call in provider.received} == {200}
    assert provider.summaries[0].reply.text.strip() in provider.summaries[1].prompt.text


async def test_the_input_of_a_summary_in_pieces_is_capped_in_dollars(start_proxy, provider):
    proxy = await start_proxy(context_window=6000, summary_max_usd="0.005")  # 2,000 tokens of gpt-4o
    await proxy.chat(agent_run(200))
    assert 0 < sum(summary.tokens for summary in provider.summaries) < 3200


@pytest.mark.parametrize(
    "script",
    [
        lambda received: ScriptedReply(" \n"),
        lambda received: ScriptedReply("USELESS and cut", cut_short=True),
        lambda received: ScriptedReply("USELESS", (ToolCall("c", "bash", "{}"),)),
        lambda received: ScriptedReply("USELESS " + received.prompt.text),
        lambda received: ScriptedReply("USELESS " + received.prompt.text[:3000]),
    ],
    ids=["blank", "length", "tool", "echo", "part echo"],
)
async def test_a_useless_summary_is_booked_and_not_stored(start_proxy, provider, script):
    provider.summary_script, provider.cuts_replies = script, False
    proxy = await start_proxy(threshold=4000)
    responses = await play(proxy, agent_run(45), start=20)
    assert len(compactions(responses)) >= 2
    assert not any("USELESS" in call.prompt.text for call in provider.calls)
    assert [(row.outcome, row.cost_nanos > 0) for row in proxy.rows("summary")] == [("rejected", True)] * 2


async def test_one_rejected_summary_and_one_accepted_both_reduce_the_savings(start_proxy, provider):
    provider.summary_script = lambda r: (
        stand_in_summary(r) if len(provider.summaries) > 1 else ScriptedReply("")
    )
    proxy = await start_proxy(threshold=4000)
    await proxy.chat(agent_run(20))
    rows = proxy.rows("summary")
    assert sorted(row.outcome for row in rows) == ["ok", "rejected"]
    assert all(row.saved_nanos == -row.cost_nanos < 0 for row in rows)
    assert proxy.checkpoints()[0].method == "summary"


async def test_a_hanging_summarizer_is_waited_for_once_and_its_late_summary_feeds_the_next(
    start_proxy, provider
):
    proxy, release = await start_proxy(threshold=5000, summary_wait_seconds=0.05), hold_summaries(provider)
    history = agent_run(20)
    assert (await proxy.chat(history)).headers["x-pleat-compaction"].startswith("compacted (digest")
    release.set()
    await proxy.summaries_done()
    await proxy.chat(history + tool_turn(20, "ok"))
    assert provider.calls[1].body["messages"][1] == provider.calls[0].body["messages"][1]
    await play(proxy, history + tool_turns(20, 32), start=21)
    assert proxy.checkpoints()[1].method == "summary"


async def test_a_summary_call_that_hangs_is_timed_out_and_booked(start_proxy, provider):
    proxy = await start_proxy(threshold=4000, summary_timeout_seconds=0.05)
    hold_summaries(provider)
    assert (await proxy.chat(agent_run(20))).status == 200
    assert [(row.error_class, row.usage_source) for row in proxy.rows("summary")] == [
        ("timeout", "estimated")
    ]


@pytest.mark.parametrize(
    ("status", "error", "kind", "tries"),
    [
        (500, {"message": "oops"}, "service", 4),
        (429, {"message": "slow down", "code": "rate_limit_exceeded"}, "rate_limit", 4),
        (429, {"message": "You exceeded your quota", "code": "insufficient_quota"}, "quota", 1),
        (504, {"message": "too slow"}, "timeout", 4),
        (401, {"message": "bad key"}, "authentication", 1),
        (404, {"message": "no such model"}, "not_found", 1),
        (400, {"message": "bad parameter"}, "validation", 1),
    ],
)
async def test_failures_are_classified_retried_if_that_helps_and_then_rested(
    start_proxy, provider, status, error, kind, tries
):
    answer_summaries(provider, status, error)
    proxy = await start_proxy(threshold=4000)
    assert len(compactions(await play(proxy, agent_run(45), start=20))) >= 2
    assert [row.error_class for row in proxy.rows("summary")] == [kind] * tries
    await proxy.stop()
    assert len([line["advice"] for line in proxy.logged("call") if line["purpose"] == "summary"]) == tries


async def test_a_rested_summarizer_is_tried_again(start_proxy, provider):
    answer_summaries(provider, 401, {"message": "bad key"})
    proxy = await start_proxy(threshold=5000, summarizer_rest_seconds=0)
    await proxy.chat(agent_run(20))
    provider.intercept = None
    await play(proxy, agent_run(50), start=21)
    assert proxy.checkpoints()[-1].method == "summary"


async def test_no_base64_goes_to_the_summarizer(start_proxy, provider):
    data = base64.b64encode(bytes(range(256)) * 6000).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    proxy = await start_proxy(threshold=5000)
    responses = await play(
        proxy, [user([{"type": "text", "text": "Build this."}, image]), *tool_turns(0, 14)]
    )
    assert int(responses[0].headers["x-pleat-tokens-original"]) < 1000
    assert provider.summaries and not any(data[:64].encode() in summary.raw for summary in provider.summaries)
    assert compactions(responses) and image in provider.calls[-1].body["messages"][0]["content"]


async def test_another_model_and_a_prompt_of_ones_own(start_proxy, provider):
    proxy = await start_proxy(
        threshold=4000, summarizer="gpt-5-mini", summary_prompt="Be terse.", summary_prompt_extra="In Welsh."
    )
    await proxy.chat(agent_run(20), max_tokens=50)
    (summary,) = provider.summaries
    assert (summary.status, summary.model, summary.credential) == (200, "gpt-5-mini", "made-up-key")
    assert summary.prompt.text.endswith("Be terse.\n\nIn Welsh.")


async def test_another_server_never_sees_the_clients_credential(start_proxy, provider, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "key-for-summaries")
    async with Simulator() as other:
        proxy = await start_proxy(
            threshold=4000, summarizer="small", summarizer_upstream=other.url, summarizer_key_env="OTHER_KEY"
        )
        await proxy.chat(agent_run(20), headers={"cookie": "session=1"})
        (summary,) = other.received
    assert summary.credential == "key-for-summaries" and not provider.summaries
    assert "made-up-key" not in json.dumps(dict(summary.headers)) and "cookie" not in summary.headers


async def test_no_summarizer(start_proxy, provider):
    proxy = await start_proxy(threshold=4000, summarizer="none")
    assert compactions([await proxy.chat(agent_run(20))]) and not provider.summaries


@pytest.mark.parametrize(
    "fields", [{"tool_choice": "required"}, {"response_format": {"type": "json_object"}}]
)
async def test_a_request_that_cannot_answer_in_prose_is_summarized_from_a_transcript(
    start_proxy, provider, fields
):
    proxy = await start_proxy(threshold="6k", models={"gpt-4o": {"price_as": "gpt-5"}})
    await play(proxy, [user(prose(20)), *tool_turns(0, 20)], **fields)
    assert provider.summaries and not any(s.body.keys() & {"tools", *fields} for s in provider.summaries)


async def test_a_streamed_summary_is_read_whatever_its_label(start_proxy, provider):
    async def unlabelled(request, received):
        return web.Response(
            body=b"".join((await provider.render(received)).chunks), content_type="text/plain"
        )

    provider.intercept = unlabelled
    proxy = await start_proxy(threshold="6k", models={"gpt-4o": {"price_as": "gpt-5"}})
    await play(proxy, agent_run(20), stream=True)
    assert provider.summaries[0].streamed and {row.outcome for row in proxy.rows("summary")} == {"ok"}
