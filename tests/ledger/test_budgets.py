"""Budgets, events, the webhook and the metrics."""

import asyncio
import base64
import json
import random
import re
from datetime import datetime
from functools import partial

import pytest
import tiktoken
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from proxy.dashboard.budgets import budget_states
from proxy.ledger.metrics import Metrics
from proxy.store import Scope
from tests.support.histories import agent_run, play, user
from tests.support.ledger import call
from tests.support.proxy import eventually

CENT_NANOS = 10**7


@pytest.fixture
def cent_a_call(provider):
    """Every reply is 1,000 tokens of gpt-4o, and takes a moment."""

    async def answer(request, received):
        await asyncio.sleep(0.01)
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 1000}})

    provider.intercept = answer


async def statuses(proxy, calls, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return [(await proxy.chat([user("Hi")], headers, max_tokens=1000)).status for _ in range(calls)]


@pytest.mark.parametrize(
    ("per", "one", "another"),
    [
        ("conversation", {"x_pleat_conversation": "a"}, {"x_pleat_conversation": "b"}),
        ("tag", {"x_pleat_tag": "a"}, {"x_pleat_tag": "b"}),
        ("caller", {"authorization": "a"}, {"authorization": "b"}),
    ],
)
async def test_each_subject_has_its_own_cap(start_proxy, cent_a_call, per, one, another):
    proxy = await start_proxy(budgets={"cap": {"usd": "0.02", "per": per}})
    assert await statuses(proxy, 3, **one) == await statuses(proxy, 3, **another) == [200, 200, 429]


async def test_a_pattern_narrows_a_budget(start_proxy, cent_a_call):
    proxy = await start_proxy(budgets={"cap": {"usd": "0.01", "per": "tag", "only": "ci-*"}})
    assert await statuses(proxy, 2, x_pleat_tag="ci-1") == [200, 429]
    assert await statuses(proxy, 2, x_pleat_tag="dev") == await statuses(proxy, 2) == [200, 200]


async def test_50_parallel_calls_overshoot_by_no_more_than_one(start_proxy, cent_a_call):
    proxy = await start_proxy(budgets={"cap": {"usd": "0.095"}})
    await asyncio.gather(*(statuses(proxy, 1) for _ in range(50)))
    assert sum(row.cost_nanos for row in proxy.rows()) // CENT_NANOS == 10


@pytest.mark.parametrize("shadow", [False, True])
@pytest.mark.parametrize("size_bytes", [6_000, 15_000])
async def test_dense_text_overshoots_by_no_more_than_one_call(
    vocabulary, start_proxy, provider, size_bytes, shadow
):
    """Base64 has far more tokens than its length suggests, so it must be counted before it is reserved."""
    texts = [base64.b64encode(random.Random(seed).randbytes(size_bytes)).decode() for seed in range(50)]
    tokens = max(len(tiktoken.get_encoding("o200k_base").encode(text)) for text in texts)

    async def answer(request, received):
        await asyncio.sleep(0.5)  # long enough for a rough reservation to let the others in
        return web.json_response({"usage": {"prompt_tokens": tokens, "completion_tokens": 1}})

    async def send(text):
        await proxy.chat([user(text)], max_tokens=1)

    provider.intercept = answer
    call_nanos = tokens * 2500  # gpt-4o's input price
    proxy = await start_proxy(budgets={"cap": {"usd": f"{9.5 * call_nanos / 10**9:.6f}"}}, shadow=shadow)
    await asyncio.gather(*map(send, texts))
    assert sum(row.cost_nanos or 0 for row in proxy.rows()) // call_nanos == 10


async def test_a_reservation_is_given_back(start_proxy):
    proxy = await start_proxy(budgets={"cap": {"usd": "0.02"}})
    assert await statuses(proxy, 10) == [200] * 10


@pytest.mark.parametrize(
    ("period", "next_day", "next_month"), [("day", 200, 200), ("month", 429, 200), ("lifetime", 429, 429)]
)
async def test_budgets_survive_a_restart_and_start_afresh(
    start_proxy, cent_a_call, period, next_day, next_month
):
    now = [datetime(2026, 3, 30, 23, 59)]
    settings = {"budgets": {"cap": {"usd": "0.01", "period": period}}, "clock": lambda: now[0].timestamp()}
    proxy = await start_proxy(**settings)
    assert await statuses(proxy, 1) == [200]
    await proxy.stop()
    proxy = await start_proxy(**settings)
    assert await statuses(proxy, 1) == [429]
    for now[0], status in ((datetime(2026, 3, 31), next_day), (datetime(2026, 4, 1), next_month)):
        assert await statuses(proxy, 1) == [status]


async def test_a_budget_holds_after_retention_has_erased_its_rows(start_proxy, cent_a_call, store_settings):
    now = [datetime(2026, 3, 2)]
    settings = {
        "budgets": {
            "month": {"usd": "0.02", "period": "month"},
            "ever": {"usd": "0.02", "per": "tag"},
        },
        "retention_days": 7,
        "database": store_settings.database,
        "clock": lambda: now[0].timestamp(),
    }
    proxy = await start_proxy(**settings)
    assert await statuses(proxy, 2, x_pleat_tag="old") == [200, 200]
    for now[0], status, month_usd in ((datetime(2026, 3, 20), 429, 0.02), (datetime(2026, 4, 20), 200, 0)):
        await proxy.stop()
        proxy = await start_proxy(**settings)
        await eventually(lambda proxy=proxy: all(row.erased for row in proxy.rows()))
        shown = proxy.read(
            partial(
                budget_states,
                budgets=proxy.settings.budgets,
                now_ms=now[0].timestamp() * 1000,
                filters=Scope(),
                limit=10,
            )
        )
        assert float(shown[0].subjects[0].spent_usd) == pytest.approx(month_usd, abs=1e-4)
        assert await statuses(proxy, 1, x_pleat_tag="old") == [429]
        assert await statuses(proxy, 1, x_pleat_tag="new") == [status]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_reservations_are_not_taken_for_spend(start_proxy, provider, replicas, monkeypatch):
    monkeypatch.setattr("proxy.server.admission.WAIT_SECONDS", 0.2)
    answers = asyncio.Event()

    async def answer(request, received):
        await answers.wait()
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 13_000}})

    def events():
        return [
            event.detail for event in one.read(lambda r: r.events(Scope())) if event.kind == "budget_reached"
        ]

    provider.intercept = answer
    proxies = [await start_proxy(budgets={"cap": {"usd": "0.25"}}) for _ in range(replicas)]
    one, other = proxies[0], proxies[-1]
    in_flight = asyncio.gather(*(one.chat([user("Hi")], max_tokens=16_000) for _ in range(2)))
    await eventually(lambda: len(provider.received) == 2)
    refused = await other.chat([user("Hi")])
    assert refused.status == 503 and b"$0 is spent, and $0.32" in refused.data and b"reserved" in refused.data
    assert "retry-after" in refused.headers and "x-should-retry" not in refused.headers
    await asyncio.sleep(0.3)
    assert not events()
    answers.set()
    await in_flight
    assert b"is used up: $0.26" in (await one.chat([user("Hi")])).data
    assert [event["spent_usd"][:4] for event in await eventually(events)] == ["0.26"]


async def test_a_summary_waits_for_a_call_that_has_reserved_the_whole_cap(start_proxy, provider):
    async def slow(request, received):
        await asyncio.sleep(0.3)

    provider.intercept = slow
    proxy = await start_proxy(budgets={"cap": {"usd": "0.5"}}, threshold=8000)
    for turns in range(15, 45):
        response = await proxy.chat(agent_run(turns), max_tokens=100_000)
        if "a summary is being written" in response.headers["x-pleat-compaction"]:
            break
    await proxy.summaries_done()
    assert [row.outcome for row in proxy.rows("summary")] == ["ok"]


@pytest.mark.parametrize(("setting", "status"), [("allow", 200), ("refuse", 429)])
async def test_unpriced_models(start_proxy, setting, status):
    proxy = await start_proxy(budgets={"cap": {"usd": 5}}, budget_unpriced=setting)
    assert (await proxy.chat([user("Hi")], model="made-up")).status == status


async def test_summaries_and_other_routes_count_too(start_proxy, provider):
    proxy = await start_proxy(budgets={"cap": {"usd": "0.005"}}, threshold=4000)
    assert (await proxy.chat(agent_run(20))).status == 429
    assert (
        await proxy.post({"model": "text-embedding-3-small", "input": "x"}, "/v1/embeddings")
    ).status == 429
    assert provider.received == provider.summaries != []


@pytest.fixture
async def webhook(aiohttp_server, monkeypatch):
    """Refuses each event once."""
    monkeypatch.setattr("proxy.ledger.events.BACKOFF_SECONDS", (0.001,))
    seen, taken = set(), []

    async def hook(request):
        event = await request.json()
        if event["id"] in seen:
            taken.append(event)
            return web.Response()
        seen.add(event["id"])
        return web.Response(status=503)

    (app := web.Application()).router.add_post("/", hook)
    return str((await aiohttp_server(app)).make_url("/")), taken


async def test_a_logging_budget_tells_once_even_across_a_restart(start_proxy, cent_a_call, webhook):
    url, taken = webhook
    for _ in range(2):
        proxy = await start_proxy(
            budgets={"soft": {"usd": "0.03", "warn_at": "50%", "action": "log"}}, webhook_url=url
        )
        assert await statuses(proxy, 5) == [200] * 5
        await proxy.stop()
    assert sorted((event["kind"], event["detail"]["budget"]) for event in taken) == [
        ("budget_reached", "soft"),
        ("budget_warning", "soft"),
    ]
    assert len(proxy.logged("budget_")) == 2


async def test_context_levels_and_compactions_are_events(start_proxy, webhook):
    url, taken = webhook
    proxy = await start_proxy(context_window=8000, webhook_url=url)
    await play(proxy, agent_run(24))
    await eventually(lambda: len(taken) == 2 + len(proxy.checkpoints()) > 2)
    names = [event["detail"].get("level", event["kind"]) for event in taken]
    assert set(names) == {"compaction_done", "critical", "warning"}
    assert "parser" not in json.dumps(taken)


async def test_a_webhook_that_never_answers_holds_up_no_call(start_proxy, provider):
    async def hang(request, received):
        if request.path == "/hook":
            await asyncio.Event().wait()

    provider.intercept = hang
    proxy = await start_proxy(context_window=4000, summarizer="none", webhook_url=f"{provider.origin}/hook")
    await play(proxy, agent_run(20))
    await eventually(lambda: any(call.path == "/hook" for call in provider.received))
    assert (await proxy.chat(agent_run(40))).status == 200


async def test_metrics_agree_with_the_ledger_and_have_bounded_labels(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    await play(proxy, agent_run(20))
    await proxy.summaries_done()
    for number in range(60):
        await proxy.chat([user("Hi")], model=f'model"\n{number}')
    provider.keys = []
    await proxy.chat([user("Hi")])
    async with proxy.http.get(f"{proxy.origin}/metrics") as response:
        samples = [
            sample
            for family in text_string_to_metric_families(await response.text())
            for sample in family.samples
        ]

    def total(name, **labels):
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    rows = proxy.rows()
    assert total("gen_ai_client_inference_usage_output_tokens_total") == sum(
        row.output_tokens for row in rows
    )
    assert total("pleat_cost_usd_total") == pytest.approx(sum(row.cost_nanos or 0 for row in rows) / 1e9)
    assert total("pleat_saved_usd_total") - total("pleat_extra_usd_total") == pytest.approx(
        sum(r.saved_nanos for r in rows) / 1e9
    )
    assert total("pleat_compactions_total") == len(proxy.checkpoints())
    assert total("pleat_errors_total", error_type="authentication") == 1
    assert total("pleat_added_latency_seconds_count") == 82
    assert len({s.labels.get("gen_ai_request_model") for s in samples}) <= 52


def test_known_providers_have_their_conventional_names():
    metrics = Metrics({"one": "https://api.x.ai/v1", "local": "http://localhost:8080/v1"})
    for upstream in ("one", "local"):
        metrics.count_call(call(upstream=upstream))
    assert set(re.findall(rb'gen_ai_provider_name="(\w+)"', metrics.render())) == {b"x_ai", b"local"}
