"""Batches and other work that outlasts its call: booked once, when its usage passes through."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from proxy.store import Scope
from tests.support.histories import user
from tests.support.proxy import KEY

USAGE = {"input_tokens": 1_000_000, "output_tokens": 0}
RESPONSE = {"id": "resp_1", "object": "response", "model": "gpt-5", "background": True}
DONE = RESPONSE | {"status": "completed", "usage": USAGE}
BATCH = {"id": "batch_1", "object": "batch", "model": "gpt-5.4"}
BATCH_DONE = BATCH | {"output_file_id": "file-9", "request_counts": {"completed": 10}}
RUN = {"id": "run_1", "object": "thread.run", "model": "gpt-5"}
GEMINI = {"response": {"modelVersion": "gemini-2.5-flash", "usageMetadata": {"promptTokenCount": 100_000}}}


def lines(result):
    return "\n".join(json.dumps({"custom_id": str(n)} | result) for n in range(10)).encode()


def claude(model):
    message = {"type": "message", "model": model, "usage": {"input_tokens": 100_000, "output_tokens": 0}}
    return lines({"result": {"type": "succeeded", "message": message}})


FILE = lines({"response": {"body": {"model": "gpt-5.4-2026-03-05", "usage": {"prompt_tokens": 100_000}}}})
# The call that begins it, its reply, what the client then fetches, and the cost in cents.
JOBS = {
    "a background response": (
        "/v1/responses",
        RESPONSE | {"status": "queued"},
        {"/v1/responses/resp_1": DONE},
        125,
    ),
    "its stream, resumed": (
        "/v1/responses",
        RESPONSE | {"status": "queued"},
        {"/v1/responses/resp_1": b"data: " + json.dumps({"response": DONE}).encode() + b"\n\n"},
        125,
    ),
    "one that ended in its call": ("/v1/responses", DONE, {"/v1/responses/resp_1": DONE}, 125),
    "a batch, then its file": (
        "/v1/batches",
        BATCH,
        {"/v1/batches/batch_1": BATCH_DONE | {"usage": USAGE}, "/v1/files/file-9/content": FILE},
        125,
    ),
    "a batch without usage": (
        "/v1/batches",
        BATCH,
        {"/v1/batches/batch_1": BATCH_DONE, "/v1/files/file-9/content": FILE},
        125,
    ),
    "a list of batches, one of them another's": (
        "/v1/batches",
        BATCH,
        {"/v1/batches": {"data": [BATCH_DONE | {"usage": USAGE}, BATCH | {"id": "old", "usage": USAGE}]}},
        125,
    ),
    "a batch of messages on two models": (
        "/v1/messages/batches",
        {"id": "msgbatch_1", "type": "message_batch"},
        {
            "/v1/messages/batches/msgbatch_1/results": claude("claude-sonnet-4-6")
            + b"\n"
            + claude("claude-opus-4-6")
        },
        150 + 250,
    ),
    "a thread's run": (
        "/v1/threads/t/runs",
        RUN,
        {"/v1/threads/t/runs/run_1": RUN | {"usage": {"prompt_tokens": 10**6}}},
        125,
    ),
    "gemini's batch": (
        "/v1beta/models/gemini-2.5-flash:batchGenerateContent",
        {"name": "batches/b1"},
        {
            "/v1beta/batches/b1": {
                "name": "batches/b1",
                "metadata": {"output": {"inlinedResponses": {"inlinedResponses": [GEMINI] * 10}}},
            }
        },
        15,
    ),
    "its file": (
        "/v1beta/models/gemini-2.5-flash:batchGenerateContent",
        {"name": "batches/b1"},
        {
            "/v1beta/batches/b1": {
                "name": "batches/b1",
                "metadata": {"output": {"responsesFile": "files/f1"}},
            },
            "/download/v1beta/files/f1:download": lines(GEMINI),
        },
        15,
    ),
}


def serving(first, pages):
    async def answer(request, received):
        page = first if request.method == "POST" else pages[request.path]
        if isinstance(page, dict):
            return web.json_response(page)
        kind = "text/event-stream" if page.startswith(b"data:") else "application/octet-stream"
        return web.Response(body=gzip.compress(page), content_type=kind, headers={"content-encoding": "gzip"})

    return answer


async def fetch(proxy, pages):
    for path, page in pages.items():
        async with proxy.http.get(proxy.origin + path, headers=KEY) as reply:
            assert page == (await reply.json() if isinstance(page, dict) else await reply.read())


def totals(proxy):
    return proxy.read(lambda reader: reader.totals(Scope()))


@pytest.mark.parametrize(("path", "first", "pages", "cents"), JOBS.values(), ids=JOBS)
async def test_a_job_is_booked_once(start_proxy, provider, path, first, pages, cents):
    provider.intercept = serving(first, pages)
    proxy = await start_proxy(budgets={"cap": {"usd": "0.1", "per": "tag"}}, budget_unpriced="allow")
    await proxy.post({"input": "Hi"}, f"/t/nightly{path}")
    assert totals(proxy).unpriced_calls == ("usage" not in first)
    await asyncio.gather(fetch(proxy, pages), fetch(proxy, pages))
    assert (await proxy.chat([user("Hi")], {"x-pleat-tag": "nightly"})).status == 429
    await proxy.stop()
    await fetch(proxy := await start_proxy(), pages)
    assert (totals(proxy).cost_nanos, totals(proxy).unpriced_calls) == (cents * 10**7, 0)
    assert {row.tag for row in proxy.rows()} == {"nightly"}


async def test_replicas_book_a_job_once_even_if_it_began_elsewhere(start_proxy, provider, store_settings):
    path, first, pages, cents = JOBS["a batch, then its file"]
    provider.intercept = serving(first, pages)
    replicas = [await start_proxy(database=store_settings.database) for _ in range(2)]
    await asyncio.gather(*(fetch(proxy, pages) for proxy in replicas))
    assert totals(replicas[0]).cost_nanos == cents * 10**7

    pages = pages | {
        "/v1/batches/batch_2": BATCH_DONE | {"id": "batch_2", "output_file_id": "f", "usage": USAGE}
    }
    provider.intercept = serving(BATCH | {"id": "batch_2"}, pages)
    await replicas[0].post({}, path)
    replicas[0].rows()
    await fetch(replicas[1], pages)
    assert (totals(replicas[0]).cost_nanos, totals(replicas[0]).unpriced_calls) == (2 * cents * 10**7, 0)


async def test_a_running_total_is_booked_as_it_grows_and_stays_marked(start_proxy, provider):
    session, pages = {"id": "s1", "type": "session", "agent": {"model": {"id": "claude-sonnet-4-6"}}}, {}
    provider.intercept = serving(session, pages)
    proxy = await start_proxy()
    await proxy.post({}, "/v1/sessions")
    for tokens in (1000, 1000, 3000):
        pages["/v1/sessions/s1"] = session | {"usage": {"input_tokens": tokens}}
        await fetch(proxy, pages)
    assert [(row.cost_nanos, row.cost_omits) for row in proxy.rows("extra")] == [
        (3_000_000, "session_time"),
        (6_000_000, "session_time"),
    ]


async def test_other_things_that_show_usage_are_not_booked(start_proxy, provider):
    pages = {
        "/v1/responses/resp_1": DONE | {"background": False},
        "/v1/files/notes/content": b'{"usage": {"prompt_tokens": 5}}\n',
        "/v1/files/picture/content": b"\x89PNG\n" + FILE,
    }
    provider.intercept = serving({}, pages)
    await fetch(proxy := await start_proxy(), pages)
    assert not proxy.rows()


async def test_a_background_window_keeps_its_discount_until_the_result_is_fetched(start_proxy, provider):
    path, first, pages, cents = JOBS["a background response"]
    provider.intercept, proxy = serving(first, pages), await start_proxy()
    await proxy.post({"input": "Hi", "background_options": {"completion_window": "8h"}}, path)
    await fetch(proxy, pages)
    assert totals(proxy).cost_nanos == 6 * cents * 10**6
