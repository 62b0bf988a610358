"""The JSON API, on both databases."""

import asyncio

import pytest
from aiohttp import web

from proxy.dashboard import add_routes
from proxy.reports.periods import HOUR_MS, now_ms
from proxy.settings import Settings
from proxy.store import DAY_MS
from proxy.store.records import EventRecord, StartRecord
from tests.support.ledger import NOON_MS, call, checkpoint

DOLLAR = 10**9
BUDGETS = {
    "all": {"usd": 10},
    "teams": {"usd": 2, "per": "tag", "only": "team-*", "period": "day"},
}


@pytest.fixture
async def client(aiohttp_client, store):
    app = web.Application()
    add_routes(app, store, lambda: Settings(budgets=BUDGETS), lambda request: True)
    return await aiohttp_client(app)


async def get(client, route, status=200, **query):
    reply = await client.get(f"/pleat/api/{route}", params=query)
    assert reply.status == status, await reply.text()
    return await reply.json()


@pytest.mark.parametrize("gap_ms", [700, 60_000, HOUR_MS, 5 * DAY_MS])
async def test_the_timeline_adds_up_to_the_totals(client, store, gap_ms):
    store.write(
        [call(at_ms=NOON_MS + n * gap_ms, request_model=f"m{n % 8}", cost_nanos=DOLLAR) for n in range(80)]
    )
    found = await get(client, "overview", since="2025-06-16T12:00:00.001Z", tz="America/St_Johns")
    timeline = found["timeline"]
    assert sum(timeline["cost_usd"]) == sum(timeline["calls"]) == found["totals"]["cost_usd"] == 79
    assert [sum(model["cost_usd"]) for model in timeline["models"]] == [
        row["cost_usd"] for row in found["by_model"]
    ]
    assert len(timeline["edges_ms"]) == len(timeline["cost_usd"]) + 1 <= 103
    assert found["truncated"] == ["model"]


async def test_an_empty_ledger_differs_from_an_empty_period(client, store):
    assert (await get(client, "overview"))["empty"]
    store.write([call()])
    found = await get(client, "overview", since="1h", tz="No/Such_Zone")
    assert (found["empty"], found["timeline"], found["totals"]["calls"]) == (False, None, 0)


async def test_lists_come_in_pages(client, store):
    for n in range(5):
        labels = {"conversation": f"c{n}", "at_ms": NOON_MS - n}
        store.write(
            [call(cost_nanos=n, task="t", **labels), EventRecord(id=str(n), kind="context_level", **labels)]
        )
    for route, query, order in [
        ("conversations", {}, "43210"),
        ("conversations", {"order": "recent"}, "01234"),
        ("conversations", {"task": "t"}, "43210"),
        ("report", {"by": "turn"}, "01234"),
        ("calls", {}, "43210"),
        ("events", {}, "01234"),
    ]:
        offset, names = 0, []
        while offset is not None:
            page = await get(client, route, limit=2, offset=offset, **query)
            names += [item["conversation"][1] for item in page["items"]]
            offset = page["next_offset"]
        assert "".join(names) == order, (route, query)


async def test_budgets_show_who_is_nearest_the_cap(client, store):
    spent = {"team-a": 2.5, "team-b": 1.6, "other": 3, "": 0.1}
    store.write([call(at_ms=now_ms(), tag=tag, cost_nanos=int(usd * DOLLAR)) for tag, usd in spent.items()])
    store.write([call(tag="team-b", cost_nanos=DOLLAR // 2)])
    found = {budget["name"]: budget["subjects"] for budget in (await get(client, "budgets"))["items"]}
    assert [tuple(row.values()) for row in found["all"]] == [("", 7.7, "ok", True, "")]
    assert [tuple(row.values())[:3] for row in found["teams"]] == [
        ("team-b", 1.6, "warning"),
        ("team-a", 2.5, "reached"),
    ]


async def test_a_budgets_live_subjects_come_before_those_that_spent_more(aiohttp_client, store):
    app, settings = web.Application(), Settings(budgets={"each": {"usd": 2, "per": "conversation"}})
    add_routes(app, store, lambda: settings, lambda request: True)
    client = await aiohttp_client(app)
    store.write([call(conversation=f"old-{n}", cost_nanos=(3 + n) * DOLLAR) for n in range(5)])
    store.write(
        [call(conversation="live", at_ms=at_ms, cost_nanos=DOLLAR // 4) for at_ms in (NOON_MS, now_ms())]
    )
    (budget,) = (await get(client, "budgets"))["items"]
    assert [(row["subject"], row["spent_usd"]) for row in budget["subjects"]] == [
        ("live", 0.5),
        ("old-4", 7),
        ("old-3", 6),
    ]
    assert (budget["more"], budget["blocked"]) == (True, [])
    (budget,) = (await get(client, "budgets", subjects=6))["items"]
    assert (len(budget["subjects"]), budget["more"]) == (6, False)


async def test_filters_combine(client, store):
    labels = {"tag": "t", "request_model": "m", "caller": "c"}
    store.write(
        [
            call(conversation="all", **labels),
            *(call(conversation=name, **labels | {name: ""}) for name in labels),
        ]
    )
    store.write(
        [StartRecord(name, NOON_MS, "c", project="/p", title="Some Words") for name in ("all", "tag")]
    )
    for query, names in [
        ({"tag": "t", "model": "m", "caller": "c"}, {"all"}),
        ({"project": "/p", "q": "words"}, {"all", "tag"}),
        ({"tag": "(none)", "model": ""}, {"tag"}),
        ({"q": "words\0"}, set()),
    ]:
        for route, own in [("conversations", {}), ("conversations", {"order": "recent"}), ("calls", {})]:
            assert {
                row["conversation"] for row in (await get(client, route, **own, **query))["items"]
            } == names
        overview = await get(client, "overview", **query)
        assert (
            overview["totals"]["calls"] == sum((overview["timeline"] or {"calls": []})["calls"]) == len(names)
        )
    assert (await get(client, "labels"))["project"] == ["", "/p"]


async def test_a_checkpoint_comes_with_its_exact_text(client, store):
    name, text = "../a/b?c#d %2F", "<b>\0 half of \ud83d"
    recalled = [{"source": "turn 3", "score": 0.5}]
    store.write(
        [
            call(conversation=name),
            checkpoint(conversation=name, text=text, method="recall", recalled=recalled),
        ]
    )
    (listed,) = (await get(client, "conversation", name=name))["checkpoints"]
    assert listed["recalled"] == [recalled[0] | {"trigger": "recall"}]
    assert (await get(client, "checkpoint", id=listed["id"]))["text"] == text


async def test_a_bad_request_says_what_to_change(client):
    for route, query, status, advice in [
        ("overview", {"since": "soon"}, 400, "write 7d"),
        ("calls", {"limit": "1001"}, 400, "from 1 to 1000"),
        ("events", {"offset": "-1"}, 400, "offset"),
        ("report", {"by": "colour"}, 400, "one or more of day"),
        ("conversation", {}, 400, "name is required"),
        ("conversation", {"name": "\0"}, 404, "No conversation"),
        ("checkpoint", {"id": "x"}, 404, "no such checkpoint"),
        ("conversations", {"q": "a " * 21}, 400, "at most 20 words"),
        ("nothing", {}, 404, "overview"),
    ]:
        assert advice in (await get(client, route, status, **query))["error"]["message"]


async def test_a_database_that_is_away_gives_503(client, store):
    store.close()
    assert "unavailable" in (await get(client, "overview", 503))["error"]["message"]


async def test_scores_attach_to_a_call_and_a_conversation(client, store, monkeypatch):
    # The row arrives after the first request does, as it does when a harness is quick.
    asyncio.get_running_loop().call_later(0.03, store.write, [call(id="c1")])
    for body in [{"call_id": "c1", "score": 1}, {"conversation": "alpha", "score": 0.25, "success": False}]:
        assert (await client.post("/pleat/api/scores", json=body)).status == 200
    monkeypatch.setattr("proxy.dashboard.routes._ROW_WAITS_SECONDS", ())
    for status, body in [
        (400, '{"conversation": "alpha"}'),
        (400, '{"score": 1}'),
        (400, '{"conversation": "alpha", "score": NaN}'),
        (400, '{"conversation": "alpha", "score": 1e999}'),
        (400, '{"conversation": "alpha", "score": "high"}'),
        (400, '{"conversation": "alpha", "score": 1, "sucess": true}'),
        (400, '{"conversation": "beta", "call_id": "c1", "score": 1}'),
        (400, "[" * 10_000),
        (404, '{"conversation": "alp", "score": 1}'),
        (404, '{"call_id": "c\\u0000", "score": 1}'),
        (413, " " * 20_000),
    ]:
        assert (await client.post("/pleat/api/scores", data=body)).status == status, body[:80]
    scores = (await get(client, "conversation", name="alpha"))["scores"]
    assert {row["call_id"]: (row["score"], row["success"]) for row in scores} == {
        "c1": (1, None),
        "": (0.25, False),
    }


async def test_the_page_is_served_under_a_strict_policy(client):
    reply = await client.get("/pleat")
    assert (reply.url.path, reply.content_type) == ("/pleat/", "text/html")
    policy = reply.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert (await client.get("/pleat/static/..%2Froutes.py")).status == 404
