"""One customer of a product can be seen, capped, stopped and erased."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web

from proxy.ledger.retention import forget_expired
from proxy.ledger.transcripts import Transcripts
from proxy.simulator import stand_in_summary
from proxy.store import DAY_MS, Erasure, Scope, open_store
from proxy.store.records import alias
from tests.server.test_forgetting import PASSWORD, forget, traces
from tests.store.test_forgetting import tables_with
from tests.support.histories import agent_run, user
from tests.support.processes import command
from tests.support.proxy import eventually

TOKEN = "made-up-token"
SESSION = "0b9e7c52-7f5c-4b53-9d3a-6f1d2c3b4a59"
HELLO = {"model": "gpt-4o", "messages": [user("Hi")]}
DOOMED = {
    "end_user": {"x-pleat-end-user": "doomed@example.com"},
    "tag": {"x-pleat-tag": "doomed@example.com"},
    "caller": {"x-caller": "doomed@example.com"},
}


async def api(proxy, route, body=None, token=TOKEN):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    url = f"{proxy.origin}/pleat/api/{route}"
    async with proxy.http.request("POST" if body else "GET", url, json=body, headers=headers) as reply:
        return await reply.json() | {"http": reply.status}


@pytest.mark.parametrize(
    ("path", "fields", "headers", "end_user"),
    [
        ("chat/completions", {"user": "a"}, {}, "a"),
        ("chat/completions", {"user": "a"}, {"x-pleat-end-user": "b"}, "b"),
        ("chat/completions", {"user": 17}, {}, "17"),
        ("responses", {"input": "Hi", "safety_identifier": "Zoë"}, {}, "Zoë"),
        ("messages", {"max_tokens": 9, "metadata": {"user_id": "c"}}, {}, "c"),
        ("embeddings", {"input": 'Say "user": "x"', "user": "Zoë"}, {}, "Zoë"),
        (
            "messages",
            {"max_tokens": 9, "metadata": {"user_id": f"user_1_account__session_{SESSION}"}},
            {},
            "",
        ),
        (
            "messages",
            {"metadata": {"user_id": json.dumps({"device_id": "d", "session_id": SESSION})}},
            {},
            "",
        ),
        ("chat/completions", {"user": SESSION}, {"originator": "codex", "thread-id": SESSION}, ""),
    ],
)
async def test_a_row_has_its_end_user(start_proxy, provider, path, fields, headers, end_user):
    proxy = await start_proxy()
    await proxy.post(HELLO | fields, f"/v1/{path}", headers)
    assert [row.end_user for row in proxy.rows()] == [end_user]
    assert "x-pleat-end-user" not in provider.received[0].headers


async def test_each_has_a_cap_and_a_line_in_reports_however_long_the_id(start_proxy):
    proxy = await start_proxy(budgets={"each": {"usd": "0.000001", "per": "end_user"}}, admin_token=TOKEN)
    first, second = "x" * 200 + "1", "x" * 200 + "2"
    calls = [await proxy.chat([user("Hi")], user=name) for name in (first, first, second, "", "")]
    assert [call.status for call in calls] == [200, 429, 200, 200, 200]
    assert "for each end user" in calls[1].data.decode()
    report = json.loads(await command(proxy.settings, "report", "--by", "end_user", "--json"))
    assert sorted(row["calls"] for row in report["by_end_user"]) == [1, 2, 2]
    rows = (await command(proxy.settings, "export", "--format", "jsonl", "--end-user", first)).splitlines()
    assert [json.loads(row)["outcome"] for row in rows] == ["ok", "refused"]
    assert len((await api(proxy, f"calls?end_user={second}"))["items"]) == 1


async def test_a_stop_holds_one_back_also_once_they_are_forgotten(start_proxy):
    async def status(name):
        return (await proxy.chat([user("Hi")], user=name)).status

    proxy = await start_proxy()
    assert "pleat resume --end-user doomed" in await command(proxy.settings, "stop", "--end-user", "doomed")
    await eventually(lambda: proxy.logged("stopped"))
    assert (await status("doomed"), await status("other")) == (429, 200)
    await proxy.stop()
    await forget(proxy.settings, "--end-user", "doomed")
    await (proxy := await start_proxy()).stop()
    assert traces(proxy.settings) == []
    proxy = await start_proxy()
    assert await status("doomed") == 429
    await command(proxy.settings, "resume", "--end-user", "doomed")
    await eventually(lambda: proxy.logged("resumed"))
    assert await status("doomed") == 200


async def test_an_id_is_in_no_log_line_and_no_answer_without_the_token(start_proxy):
    proxy = await start_proxy(budgets={"each": {"usd": "0.000001", "per": "end_user"}})
    token = (proxy.settings.data_dir / "admin-token").read_text().strip()
    for _ in range(2):
        await proxy.chat([user("Hi")], user="private")
    await api(proxy, "stop", {"end_user": "private"}, token)
    await eventually(lambda: proxy.logged("stopped"))
    for route in ("overview", "budgets", "stops", "events", "labels", "calls", "report?by=end_user"):
        assert "private" in str(await api(proxy, route, token=token))
        assert "private" not in str(await api(proxy, route, token=""))
    assert (await api(proxy, "calls?end_user=private", token=""))["http"] == 401
    assert (await api(proxy, "forget", {"end_user": "private"}, token=""))["http"] == 401
    assert "private" not in proxy.log.getvalue()


@pytest.fixture
async def busy_proxy(start_proxy, provider, store_settings):
    """Its summaries and its provider's errors quote the password, where the request has it."""

    def with_password(received):
        reply = stand_in_summary(received)
        return replace(reply, text=reply.text + f"\nIt is {PASSWORD}." * (PASSWORD in received.prompt.text))

    async def refuse(request, received):
        if received.body.get("seed"):
            return web.json_response({"error": {"message": f"Bad word: {PASSWORD}"}}, status=400)
        return None

    provider.summary_script, provider.intercept = with_password, refuse
    budgets = {per: {"usd": "0.001", "per": per, "action": "log"} for per in DOOMED}
    settings = {"threshold": 4000, "summary_wait_seconds": 60, "transcripts": True, "budgets": budgets}
    return await start_proxy(
        database=store_settings.database, caller_header="x-caller", admin_token=TOKEN, **settings
    )


@pytest.mark.parametrize("through", ["command", "api"])
@pytest.mark.parametrize("per", DOOMED)
async def test_forgetting_leaves_no_word_or_name_and_all_the_spend(busy_proxy, per, through):
    proxy, theirs = busy_proxy, {"x-caller": "shop"} | DOOMED[per]
    history, others = agent_run(20, task=f"Log in with {PASSWORD}."), {"x-caller": "shop"}
    await proxy.chat(history, theirs | {"x-pleat-project": "doomed-project"})
    await proxy.chat([user(PASSWORD)], theirs | {"x-pleat-conversation": "doomed-chat"}, seed=1)
    await proxy.post({"model": "text-embedding-3-small", "input": PASSWORD}, "/v1/embeddings", theirs)
    await proxy.chat(agent_run(20, task="Keep this."), others | {"x-pleat-conversation": "kept"}, user="kept")
    await proxy.services.accounting.queue.flush()
    await eventually(lambda: Transcripts(proxy.settings.data_dir).has("kept"))
    assert {"calls", "checkpoints", "summaries", "starts", "events", "rollups"} <= {*traces(proxy.settings)}
    before = proxy.read(lambda reader: reader.totals(Scope()))
    (folder := proxy.settings.data_dir / "journal").mkdir(exist_ok=True)
    (damaged := folder / "1.damaged").write_text(f'{{"conversation":"doomed-chat","text":"{PASSWORD}\nkept\n')

    if through == "api":
        assert (await api(proxy, "forget", {per: "doomed@example.com"}))["calls"] == 4
    else:
        await forget(proxy.settings, f"--{per.replace('_', '-')}", "doomed@example.com")
    assert traces(proxy.settings) == []
    assert proxy.read(lambda reader: reader.totals(Scope())) == before and before.compactions == 2
    assert proxy.read(lambda reader: reader.spent_by(per, 0, ["doomed@example.com"]))["doomed@example.com"]
    kept = proxy.read(lambda reader: (reader.conversation("kept"), reader.checkpoints("kept")))
    assert (kept[0].title, kept[0].end_user, len(kept[1])) == ("Keep this.", "kept", 1)
    assert Transcripts(proxy.settings.data_dir).has("kept") and damaged.read_text() == "kept\n"

    assert (await api(proxy, "forget", {per: "doomed@example.com", "spend": True}))["calls"] == 4
    assert {row.conversation for row in proxy.rows()} == {"kept"}


async def test_their_first_call_is_forgotten_while_it_is_in_flight(busy_proxy, provider):
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def slowly(request, received):
        asked.set()
        await may_answer.wait()

    provider.intercept, proxy = slowly, busy_proxy
    headers = {"x-caller": "shop"} | DOOMED["end_user"]
    calling = asyncio.create_task(proxy.chat(agent_run(20, task=f"Log in with {PASSWORD}."), headers))
    await asked.wait()
    await forget(proxy.settings, "--end-user", "doomed@example.com")
    may_answer.set()
    assert (await calling).status == 200
    await proxy.stop()
    assert traces(proxy.settings) == []
    assert {row.end_user for row in proxy.rows()} == {alias("doomed@example.com")}


async def test_a_call_that_never_got_a_row_is_forgotten_too(start_proxy, provider):
    async def never(request, received):
        await asyncio.Event().wait()

    provider.intercept, proxy = never, await start_proxy(budgets={"all": {"usd": "0.01"}})
    other = asyncio.create_task(proxy.chat([user("Hi")], user="other"))
    await eventually(lambda: provider.received)
    waiting = asyncio.create_task(proxy.chat([user(PASSWORD)], user="17"))
    await eventually(lambda: "starts" in traces(proxy.settings))
    waiting.cancel()
    await eventually(lambda: proxy.services.inflight.held_bytes == len(provider.received[0].raw))
    other.cancel()
    await proxy.stop()
    (log := proxy.settings.data_dir / "run.log").write_text("17:02:11 call ms=170 conversation=others\n")
    await forget(proxy.settings, "--end-user", "17")
    assert (
        traces(proxy.settings) == []
        and log.read_text()
        and [row.end_user for row in proxy.rows()] == ["other"]
    )


async def test_a_resume_that_is_noticed_after_the_forgetting_brings_no_id_back(start_proxy):
    proxy = await start_proxy(admin_token=TOKEN)
    await api(proxy, "stop", {"end_user": "doomed"})
    await eventually(lambda: proxy.logged("stopped"))
    with open_store(proxy.settings) as store:  # the server does not get to look in between
        store.lift_stops(store.stops())
        store.forget(Erasure("end_user", "doomed"))
    await eventually(lambda: proxy.logged("resumed"))
    await proxy.stop()
    with open_store(proxy.settings) as store:
        assert tables_with(store, "doomed") == []


async def test_a_conversation_that_they_shared_loses_its_text_and_keeps_the_others_rows(busy_proxy):
    proxy, headers = busy_proxy, {"x-caller": "shop", "x-pleat-conversation": "room"}
    await proxy.chat([user(PASSWORD)], headers, user="doomed")
    await proxy.chat([user(PASSWORD), user("Me too.")], headers, user="other", seed=1)
    await proxy.stop()
    await forget(proxy.settings, "--end-user", "doomed", "--spend")
    assert traces(proxy.settings) == [] and [row.end_user for row in proxy.rows()] == ["other"]


async def test_text_ages_out_before_names_do_and_the_spend_never(busy_proxy):
    proxy, headers = (
        busy_proxy,
        {"x-caller": "shop", "x-pleat-conversation": "chat", "x-pleat-project": "app"},
    )
    await proxy.chat(agent_run(20, task=f"Log in with {PASSWORD}."), headers, user="customer")
    await proxy.chat([user(PASSWORD)], headers, user="customer", seed=1)
    await proxy.stop()
    settings = proxy.settings.model_copy(update={"text_retention_days": 7, "retention_days": 30})
    before = proxy.read(lambda reader: reader.totals(Scope()))

    def after(days):
        with open_store(settings) as store:
            forget_expired(store, settings, proxy.rows()[-1].at_ms + days * DAY_MS)
            has_id = bool(tables_with(store, "customer"))
        assert proxy.read(lambda reader: reader.totals(Scope())) == before
        return bool(traces(settings)), has_id, {(row.conversation, row.project) for row in proxy.rows()}

    assert after(6) == (True, True, {("chat", "app")})
    assert after(8) == (False, True, {("chat", "app")})
    assert after(31) == (False, False, {(alias("chat"), "")})
