"""Without the token the API gives every figure, and nothing that can quote a conversation."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import msgspec
import pytest
from msgspec import structs

from proxy.compaction import SummaryRecord
from proxy.dashboard import answers
from proxy.ledger.write_queue import open_ledger
from proxy.reports.periods import now_ms
from proxy.reports.totals import GROUPINGS
from proxy.server.admin import token_of
from proxy.settings import Settings
from proxy.store.records import EventRecord, QuotaRecord, ScoreRecord, StartRecord, Stop
from tests.support.ledger import call, checkpoint
from tests.support.tokens import signed_in

MARK = "canary"
SERVED = ("title", "project", "task", "error", "miss", "unused", "looped", "topic", "source", "text")
SERVED += ("summary", "digest")
TEXT_FIELDS = {
    "title",
    "project",
    "end_user",
    "task",
    "error_message",
    "cache_miss",
    "detail",
    "tools",
    "topics",
    "source",
}
QUERIES = [
    *answers.ROUTES,
    *(f"report?by={by}" for by in (*GROUPINGS, "day,project,end_user")),
    *(f"{route}?name=alpha" for route in answers.ROUTES),
    *(f"{route}?conversation=alpha&tag=night&since=1d" for route in answers.ROUTES),
    *("conversation?name=last", "conversation?name=al", "conversations?order=recent", "errors?calls=all"),
    "checkpoint?id=checkpoint-1",
]


def planted():
    """Records with a mark in each place that holds text."""
    text, at_ms = {place: f"{MARK}-{place}" for place in SERVED}, now_ms() - 1000
    row = {"at_ms": at_ms, "tag": "night", "caller": "ada", "task": text["task"], "thread": "main", "turn": 1}
    tools = {"tool_set": "set", "tool_schema_nanos": 100, "unused_tools": json.dumps({text["unused"]: 0.5})}
    miss = {"cache_miss": f"tools add {text['miss']}", "cache_miss_cause": "tools", "cache_miss_nanos": 9}
    folded = checkpoint(
        at_ms=at_ms, topics=[text["topic"]], recalled=[{"source": text["source"], "score": 1}]
    )
    loop = {"tools": [text["looped"]], "times": 4}
    return [
        *(call(**row, **tools, holdout_group="compacted", holdout_ppm=500_000) for _ in range(10)),
        call(**row, **miss),
        call(**row, request_model="unpriced", cost_nanos=None, cost_source="unknown"),
        call(**row, outcome="error", status=400, error_class="validation", error_message=text["error"]),
        StartRecord("alpha", at_ms, "ada", agent="pi", project=text["project"], title=text["title"]),
        structs.replace(folded, text=text["text"], summary=text["summary"], digest=text["digest"]),
        SummaryRecord(
            id="s", at_ms=at_ms, conversation="alpha", prefix=folded.prefix, result_hashes=b"", text=MARK
        ),
        EventRecord(id="e", at_ms=at_ms, kind="loop", conversation="alpha", tag="night", detail=loop),
        ScoreRecord(at_ms=at_ms, conversation="alpha", score=0.5),
        QuotaRecord("ada", "claude", 300, 1000, None, at_ms),
    ]


@pytest.fixture
async def proxy(start_proxy):
    proxy = await start_proxy(budgets={"each": {"usd": "0.000001", "per": "conversation"}}, holdout_share=0.5)
    with open_ledger(proxy.settings) as store:
        store.write(planted())
        store.add_stop(Stop("conversation", "alpha", 1))
    return proxy


async def ask(proxy, query, headers=None, body=None):
    method, url = "POST" if body else "GET", f"{proxy.origin}/pleat/api/{query}"
    async with proxy.http.request(method, url, headers=headers, json=body) as reply:
        return reply.status, await reply.text()


def differing(whole, part, name=""):
    """The names of the fields in which two answers of one form differ."""
    if isinstance(whole, dict) and whole.keys() == part.keys():
        return {found for key in whole for found in differing(whole[key], part[key], key)}
    if isinstance(whole, list) and len(whole) == len(part):
        return {found for pair in zip(whole, part, strict=True) for found in differing(*pair, name)}
    return set() if whole == part else {name}


@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer "}, {"authorization": "Bearer wrong-token"}]
)
async def test_no_route_gives_text_and_each_gives_all_its_figures(proxy, headers):
    with_token, withheld = "", set()
    for query in QUERIES:
        _, whole = await ask(proxy, query, signed_in(proxy.settings))
        status, part = await ask(proxy, query, headers)
        with_token += whole
        assert MARK not in part, query
        if query.startswith("checkpoint"):
            assert status == 401
        else:
            withheld |= differing(json.loads(whole), json.loads(part))
    assert [place for place in SERVED if f"{MARK}-{place}" not in with_token] == []
    assert withheld - {"now_ms", "since", "edges_ms"} == TEXT_FIELDS
    for path in ("/metrics", "/healthz"):
        async with proxy.http.get(proxy.origin + path, headers=headers) as reply:
            assert reply.status == 200 and MARK not in await reply.text()


async def test_a_search_does_not_tell_what_is_stored(proxy):
    for route in answers.ROUTES:
        for guess in (
            f"q={MARK}",
            f"q=&q={MARK}",
            f"%71={MARK}",
            f"project={MARK}-project",
            "task=x",
            "new=x",
        ):
            assert (await ask(proxy, f"{route}?{guess}"))[0] == 401, (route, guess)


async def test_stops_and_resumes_need_the_token_and_scores_do_not(proxy):
    before = await ask(proxy, "stops")
    for route in ("stop", "resume"):
        status, message = await ask(proxy, route, body={"all": True})
        assert status == 401 and "pleat dashboard" in message
    assert await ask(proxy, "stops") == before
    status, answer = await ask(proxy, "scores", body={"conversation": "alpha", "score": 1})
    assert status == 200 and MARK not in answer


async def test_what_is_added_later_is_withheld(start_proxy, monkeypatch):
    def newer(store, query):
        item = {"per": "tag", "count": 3, "a": MARK, "b": [MARK], "c": {MARK: 1}}
        return msgspec.defstruct("Newer", ["items", "d"])([item], MARK)

    monkeypatch.setitem(answers.ROUTES, "stops", newer)
    monkeypatch.setitem(answers.ROUTES, "newer", newer)
    proxy = await start_proxy()
    emptied = {"items": [{"per": "tag", "count": 3, "a": "", "b": [], "c": {}}], "d": ""}
    assert json.loads((await ask(proxy, "stops"))[1]) == emptied
    assert (await ask(proxy, "newer"))[0] == 401
    assert MARK in (await ask(proxy, "newer", signed_in(proxy.settings)))[1]


async def test_deleting_the_file_ends_its_token_and_an_empty_file_lets_nobody_in(proxy):
    path, old = proxy.settings.data_dir / "admin-token", signed_in(proxy.settings)
    path.unlink()
    assert (await ask(proxy, "checkpoint?id=checkpoint-1", old))[0] == 401
    assert (await ask(proxy, "checkpoint?id=checkpoint-1", signed_in(proxy.settings)))[0] == 200
    path.write_text("\n")
    for headers in (old, {"authorization": "Bearer "}, {}):
        assert (await ask(proxy, "checkpoint?id=checkpoint-1", headers))[0] == 401


async def test_the_folders_token_serves_neither_beside_a_set_one_nor_through_a_relay(proxy, start_proxy):
    own = signed_in(proxy.settings)
    assert (await ask(proxy, "report", own | {"x-forwarded-for": "192.0.2.1"}))[0] == 403
    assert (await ask(await start_proxy(admin_token="a long token"), "report", own))[0] == 401


def test_those_that_start_together_agree_on_one_private_token(tmp_path):
    def start(folder, together):
        settings = Settings(data_dir=folder)
        together.wait()
        return token_of(settings)

    with ThreadPoolExecutor(8) as threads:
        for folder in (tmp_path / str(number) for number in range(20)):
            assert len(set(threads.map(start, [folder] * 8, [Barrier(8)] * 8))) == 1
            assert {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()} == {
                "admin-token": 0o600
            }
