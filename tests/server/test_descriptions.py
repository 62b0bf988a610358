"""A conversation's title, agent and project: where they come from, where they show, and when they go."""

import pytest

from proxy.reports.figures import fields_of
from proxy.server.history_keys import title_from
from proxy.settings import Settings
from proxy.store import Erasure, copy_records, open_store
from proxy.store.records import StartRecord
from tests.reports.test_commands import document, pleat
from tests.support.folders import bytes_in
from tests.support.histories import user
from tests.support.ledger import call
from tests.support.sessions import qwen_session
from tests.support.tokens import signed_in

DESCRIBED = {"title": "Fix the parser.", "agent": "qwen-code", "project": "/src/parser"}


@pytest.mark.parametrize("titles", [True, False])
async def test_they_are_in_the_api_and_the_commands_and_nowhere_else(start_proxy, titles):
    proxy = await start_proxy(titles=titles, log_level="debug")
    for _, messages, headers in qwen_session("parser"):
        await proxy.chat(messages, headers)
    await proxy.stop()
    proxy, expected = await start_proxy(), DESCRIBED | ({} if titles else {"title": ""})

    async def get(path):
        async with proxy.http.get(proxy.origin + path, headers=signed_in(proxy.settings)) as response:
            return await (response.json() if "api" in path else response.text())

    shown = document(proxy.settings, "show")
    for found in (
        shown,
        *document(proxy.settings, "report")["by_conversation"],
        *(await get("/pleat/api/conversations"))["items"],
        await get("/pleat/api/conversation?name=last"),
    ):
        assert {name: found[name] for name in expected} == expected
    assert [(one["thread"].split()[0], one["calls"]) for one in shown["threads"]] == [
        ("main", 5),
        ("side", 1),
        ("subagent", 2),
    ]
    assert ("Fix the parser." in pleat(proxy.settings, "show")) == titles
    assert "parser" not in proxy.log.getvalue() + await get("/metrics")
    exported = pleat(proxy.settings, "export")
    assert exported.count(",/src/parser,") == 8 and "Fix the parser" not in exported
    pleat(proxy.settings, "forget", "last")
    assert b"parser" not in bytes_in(proxy.settings.data_dir)


@pytest.mark.parametrize(
    ("words", "title"),
    [
        ("  Two\n\tlines ", "Two lines"),
        ("word " * 50, "word " * 19 + "word…"),
        ("长" * 200, "长" * 99 + "…"),
        ("a\0b\ud800\x1b[2J", "a?b??[2J"),
        ("Use sk-proj-0123456789abcdefghij here", "Use [key] here"),
    ],
)
def test_a_title_is_one_short_clean_line(words, title):
    assert title_from(words) == title


async def test_a_call_without_words_has_no_title(start_proxy):
    proxy = await start_proxy()
    await proxy.chat([user("<system-reminder>The date is Friday.</system-reminder>")])
    await proxy.stop()
    assert document(proxy.settings, "show")["title"] == ""


def test_they_are_copied_and_the_title_goes_with_the_first_calls(store, tmp_path):
    with open_store(Settings(data_dir=tmp_path / "source")) as source:
        source.write([call(at_ms=1), call(at_ms=9), StartRecord("alpha", 1, "ann", **DESCRIBED)])
        copy_records(source, store, lambda done: None)
        assert not copy_records(source, store, lambda done: None).new

    def described():
        with store.read() as reader:
            return fields_of(reader.descriptions(["alpha"])["alpha"])

    assert described() == DESCRIBED
    store.forget(Erasure("total", "", 5))
    assert described() == DESCRIBED | {"title": ""}
    store.forget(Erasure("total", "", 10))
    assert not any(described().values())
