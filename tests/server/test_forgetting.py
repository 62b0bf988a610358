"""`pleat forget`, in another process, beside a server that is at work on the conversation."""

import asyncio
from dataclasses import replace

import pytest
from aiohttp import web

from proxy.ledger import retention
from proxy.ledger.transcripts import Transcriber, Transcripts
from proxy.simulator import stand_in_summary
from proxy.store import Erasure, open_store
from tests.store.test_forgetting import contents, tables_with
from tests.support.folders import files_in
from tests.support.histories import agent_run, user
from tests.support.processes import command

NAME, PASSWORD = "doomed-name", "doomed-password"
NAMED = {"x-pleat-conversation": NAME}


async def forget(settings, *words):
    await command(settings, "forget", *words)


def traces(settings):
    files = files_in(settings.data_dir)
    found = [path for path, content in files.items() if b"doomed" in path.name.encode() + content]
    with open_store(settings) as store:
        return found + tables_with(store, "doomed")


@pytest.mark.parametrize("words", [[NAME], ["--before", "now"], None])
async def test_a_summary_and_its_call_that_end_afterwards_leave_no_text(
    start_proxy, provider, store_settings, words
):
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def slowly(request, received):
        if received.purpose:
            asked.set()
            await may_answer.wait()

    def with_password(received):
        reply = stand_in_summary(received)
        return replace(reply, text=f"{reply.text}\nThe password is {PASSWORD}.")

    provider.intercept, provider.summary_script = slowly, with_password
    settings = {"threshold": 4000, "summary_wait_seconds": 60, "transcripts": True}
    proxy = await start_proxy(database=store_settings.database, **settings)
    history = agent_run(20, task=f"Log in with {PASSWORD}.")
    calling = asyncio.create_task(proxy.chat(history, NAMED))
    await asyncio.wait_for(asked.wait(), 20)
    if words:
        await forget(proxy.settings, *words)
    may_answer.set()
    assert (await calling).headers["x-pleat-compaction"].startswith("compacted")
    await proxy.stop()

    rows = proxy.rows()
    assert sorted(row.purpose for row in rows if row.cost_nanos) == ["client", "summary"]
    if not words:  # the search does find what it looks for
        assert {"summaries", "checkpoints", "starts", Transcripts(proxy.settings.data_dir).path(NAME)} <= {
            *traces(proxy.settings)
        }
        return
    assert traces(proxy.settings) == []

    proxy = await start_proxy(database=store_settings.database, **settings)
    assert (await proxy.chat(history, NAMED)).status == 200
    await proxy.stop()
    assert proxy.read(lambda reader: reader.conversation(NAME).title) == f"Log in with {PASSWORD}."
    assert Transcripts(proxy.settings.data_dir).has(NAME)
    with open_store(proxy.settings) as store:
        assert [len(contents(store)[table]) for table in ("summaries", "checkpoints")] == [1, 1]


async def test_a_transcript_that_forgetting_overtakes_is_deleted(start_proxy, store_settings, monkeypatch):
    append, written = Transcriber.append, []

    def overtaken(*arguments):
        with open_store(store_settings) as store:
            retention.forget(store, store_settings.data_dir, Erasure("conversation", NAME))
        append(*arguments)
        written.append(Transcripts(store_settings.data_dir).has(NAME))

    monkeypatch.setattr(Transcriber, "append", overtaken)
    proxy = await start_proxy(database=store_settings.database, transcripts=True)
    await proxy.chat([user(PASSWORD)], NAMED)
    await proxy.stop()
    assert (written, traces(proxy.settings)) == ([True], [])


@pytest.mark.parametrize("per", ["conversation", "tag", "caller", "total"])
async def test_a_spent_budget_stays_spent_until_the_spend_is_forgotten(
    start_proxy, provider, store_settings, per
):
    async def for_a_cent(request, received):
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 1000}})

    async def status_after_a_restart():
        proxy = await start_proxy(
            database=store_settings.database, budgets={"cap": {"usd": "0.01", "per": per}}
        )
        response = await proxy.chat([user("Hi")], NAMED | {"x-pleat-tag": "ci"})
        await proxy.stop()
        return response.status

    provider.intercept = for_a_cent
    assert await status_after_a_restart() == 200
    await forget(store_settings, NAME)
    assert traces(store_settings) == []
    assert await status_after_a_restart() == 429
    await forget(store_settings, NAME, "--spend")
    assert await status_after_a_restart() == 200
