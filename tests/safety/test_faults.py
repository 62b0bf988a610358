"""A fault in Pleat's own counting, compaction or books never fails a call, or makes its row untrue."""

import contextlib
import inspect
import sys

import aiohttp
import pytest

from proxy.settings import Budget
from tests.support.histories import agent_run, user

OWN_WORK = (
    *("proxy.history", "proxy.compaction", "proxy.compactor.sizing", "proxy.ledger", "proxy.store"),
    *("proxy.bounded", "proxy.call", "proxy.text", "proxy.threads"),
    *("proxy.upstream.catalogue", "proxy.upstream.model_facts", "proxy.upstream.prices"),
    *("proxy.upstream.prompt_cache", "proxy.server.attempt", "proxy.server.followups", "proxy.server.waste"),
    *("proxy.server.conversations", "proxy.server.history_keys", "proxy.server.starts"),
    *("proxy.wire.reader", "proxy.wire.reply", "proxy.wire.request", "proxy.wire.base"),
    *("proxy.wire.formats", "proxy.wire.content", "proxy.wire.stream_tap", "proxy.wire.framing"),
)
# A call cannot be admitted, named or relayed without these few lines.
INDISPENSABLE = (
    "encoded",
    "label",
    "end_user_of",
    "end_user_label",
    "project_label",
    "new_call_id",
    "random_hex",
    "Thread.__init__",
    "LoopState.__init__",
    "Names.resolved",
    "Accounting.now_ms",
    "Call.only_monitors",
    "StreamTap.__init__",
    "StreamTap.rest",
)
# These hold a stage's fallback, and are tested by breaking what they call.
FALLBACKS = ("proxy.server.attempt.render", "proxy.server.attempt.describe")


def fail(*_, **__):
    raise ZeroDivisionError("the user's secret words")


def functions_of_own_work():
    for name, module in list(sys.modules.items()):
        if name.startswith(OWN_WORK):
            classes = [found for found in vars(module).values() if inspect.isclass(found)]
            for holder in (module, *classes):
                for found in list(vars(holder).values()):
                    found = getattr(found, "fget", None) or getattr(found, "__func__", found)
                    if inspect.isfunction(found) and found.__module__ == name and not found.__closure__:
                        yield found


@contextlib.contextmanager
def broken(function):
    """Also where it has been imported by name."""
    code, function.__code__ = function.__code__, fail.__code__
    try:
        yield
    finally:
        function.__code__ = code


@contextlib.contextmanager
def noting_calls():
    called = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code))
    try:
        yield called
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_goes_through_whichever_function_fails(start_proxy, provider, stream):
    budgets = {"tight": Budget(usd=5, per="conversation")}
    proxy = await start_proxy(threshold=1500, summarizer="none", budgets=budgets, faults=True)

    compacted = {}

    async def failure(name):
        history = agent_run(6, task=f"Mend {name}.")
        for messages in (history[:2], history, [*history, user("And then?")]):
            try:
                reply = await proxy.chat(messages, stream=stream)
            except aiohttp.ClientPayloadError:
                return "the reply broke off"
            if reply.status != 200 or not reply.data.endswith(b"[DONE]\n\n" if stream else b"}"):
                return reply.status
            compacted[reply.headers["x-pleat-call-id"]] = provider.calls[-1].body["messages"] != messages
        return None

    with noting_calls() as called:
        assert await failure("nothing") is None
    used = {found for found in functions_of_own_work() if found.__code__ in called}
    functions = {f"{f.__module__}.{f.__qualname__}": f for f in used if f.__qualname__ not in INDISPENSABLE}
    failed = {}
    for name, function in sorted(functions.items()):
        if name not in FALLBACKS:
            with broken(function):
                failed[name] = await failure(name)
    assert len(functions) > 150
    assert {name: status for name, status in failed.items() if status} == {}
    assert "secret words" not in proxy.log.getvalue()

    rows = proxy.rows("client")
    assert len(rows) > 0.9 * len(compacted) and set(compacted.values()) == {True, False}
    for row in rows:
        assert bool(row.checkpoint_id) == compacted[row.id] != row.compaction.startswith("none")
        assert compacted[row.id] or (row.saved_nanos, row.tokens_forwarded) == (0, row.tokens_original)
