"""Calls fall into conversations as a person would count them, also across restarts and replicas."""

import asyncio
import itertools

import pytest
from aiohttp import web

from proxy.settings import Settings
from proxy.store import open_store
from tests.support.histories import agent_run, assistant, growing, system, tool_turns, user
from tests.support.ledger import call
from tests.support.proxy import eventually
from tests.support.sessions import aider_session, qwen_session

JOB = [system(), user("Classify: the parcel is late.")]
EXAMPLES = [system(), user("Late."), assistant("bad"), user("Early."), assistant("good")]
UUID = "3f9a0c1e-7b52-4d6a-9c11-5e2f8a7d4b60"


class Site:
    """One or more proxies on one ledger. Calls go to each in turn."""

    def __init__(self, start, proxies, restarts):
        self.start, self.proxies, self.restarts = start, proxies, restarts
        self.turn = itertools.count()

    async def send(self, messages, headers=None, status=200):
        """The conversation that the call was booked to."""
        response = await self.proxies[next(self.turn) % len(self.proxies)].chat(messages, headers)
        assert response.status == status, response.data
        return response.headers["x-pleat-conversation"]

    async def pause(self):
        """As long as a client takes to try again. A restart falls into it."""
        calls = next(self.turn)
        self.turn = itertools.count(calls)
        await eventually(lambda: len(self.proxies[0].rows("client")) == calls)
        if self.restarts:
            await self.proxies[0].stop()
            self.proxies = [await self.start()]


@pytest.fixture(params=["restarting", "replicas"])
async def site(request, start_proxy, tmp_path):
    if request.param == "restarting":
        return Site(start_proxy, [await start_proxy()], restarts=True)
    database = request.getfixturevalue("postgres").new_database()
    proxies = [await start_proxy(database=database, data_dir=tmp_path / name) for name in "ab"]
    return Site(start_proxy, proxies, restarts=False)


@pytest.fixture
async def alone(start_proxy):
    return Site(start_proxy, [await start_proxy()], restarts=False)


async def test_jobs_with_one_prompt_are_apart_and_a_retry_is_not(site, provider):
    async def fail(request, received):
        return web.json_response({"error": {"message": "Down."}}, status=500)

    jobs = [await site.send(job) for job in [JOB] * 4 + [[*EXAMPLES, user("Lost.")]] * 3]
    jobs += await asyncio.gather(*(site.send(JOB) for _ in range(4)))
    provider.intercept = fail
    jobs.append(failed := await site.send(JOB, status=500))
    await site.pause()
    assert await site.send(JOB, status=500) == failed
    provider.intercept = None
    await site.pause()
    assert await site.send(JOB) == failed
    await site.pause()
    jobs += [await site.send(JOB), await site.send(JOB), await site.send([*EXAMPLES, user("Broken.")])]
    assert len(set(jobs)) == len(jobs)


async def test_a_cap_on_each_conversation_does_not_lock_a_job_out(start_proxy):
    proxy = await start_proxy(budgets={"each": {"usd": 0.001, "per": "conversation"}})
    assert {(await proxy.chat(JOB)).status for _ in range(150)} == {200}
    await proxy.stop()
    assert len({row.conversation for row in proxy.rows()}) == 150
    assert sum(row.cost_nanos for row in proxy.rows()) > 5_000_000


async def test_runs_of_one_task_side_by_side_each_have_one_first_call(site):
    runs = [growing([*JOB, *tool_turns(first, first + 3, words=5)]) for first in (10, 20, 30)]
    names = [[await site.send(run[0]) for run in runs]]
    names.append([await site.send(run[1]) for run in runs])
    await site.pause()
    names += [[await site.send(run[turn]) for run in runs] for turn in (2, 3)]
    assert len(set(names[0])) == 3 and set(names[0]) == set(names[1])
    assert names[1] == names[2] == names[3]


@pytest.mark.parametrize(
    "run",
    [
        agent_run(3, words=5),
        [*EXAMPLES, user("Lost."), assistant("bad"), user("Why?"), assistant("So."), user("Ah.")],
    ],
)
async def test_a_run_that_repeats_to_the_letter_is_another(alone, run):
    calls = growing(run)[2 * (run[:5] == EXAMPLES) :]
    first, second = [{await alone.send(history) for history in calls} for _ in range(2)]
    assert len(first) == len(second) == 1 and first != second


def sliding(turns, kept=3):
    return [*JOB, *tool_turns(max(0, turns - kept), turns, words=5)]


def summarizing(turns):
    cut = turns // 4 * 4
    opening = [system(), user(f"Notes up to step {cut}.")] if cut else JOB
    return [*opening, *tool_turns(max(0, cut - 2), turns, words=5)]


def starting_afresh(turns):
    cut = turns // 4 * 4
    opening = [system(), user(f"Summary of the conversation so far: {cut} steps.")] if cut else JOB
    return [*opening, *tool_turns(cut, turns, words=5)]


def rebuilding(turns):
    said = [message for at in range(turns) for message in (user(f"Question {at}"), assistant(f"Answer {at}"))]
    return [system(), *said, user(f"Context for {turns}\n" * turns + f"Question {turns}")]


@pytest.mark.parametrize(("client", "pauses"), [(sliding, [7]), (summarizing, [4, 8]), (rebuilding, [2])])
async def test_a_client_that_rewrites_its_history_stays_one(site, client, pauses):
    names = set()
    for turns in range(10):
        # Where only the very last call ties it on, another replica needs that call's row.
        if turns in pauses:
            await site.pause()
        names.add(await site.send(client(turns)))
    assert len(names) == 1


async def test_a_chat_that_pleat_joins_late_is_one_though_its_last_message_changes(alone):
    assert len({await alone.send(rebuilding(turns)) for turns in range(2, 7)}) == 1


async def test_a_client_that_keeps_only_its_own_summary_stays_one(alone):
    assert len({await alone.send(starting_afresh(turns)) for turns in range(10)}) == 1


@pytest.mark.parametrize("headers", [{}, {"x-session-id": "named"}])
async def test_a_sliding_window_is_compacted_but_stores_no_checkpoints(start_proxy, headers):
    proxy = await start_proxy(threshold=2500, summarizer="none")
    for turns in range(22):
        await proxy.chat([*JOB, *tool_turns(max(0, turns - 10), turns)], headers)
    await proxy.stop()
    assert len({row.conversation for row in proxy.rows()}) == 1
    assert all(row.tokens_forwarded <= 2500 < row.tokens_original for row in proxy.rows()[12:])
    assert max(found.turn for found in proxy.checkpoints()) <= 11
    assert not {row.id for row in proxy.rows()[12:]} & {found.call_id for found in proxy.checkpoints()}


@pytest.mark.parametrize("session", [aider_session, qwen_session])
async def test_an_agent_that_names_nothing_has_one_conversation_for_each_session(site, session):
    names = {}
    for topic in ("parser", "lexer"):
        calls = session(topic)
        for at, (_, messages, headers) in enumerate(calls):
            names.setdefault(topic, set()).add(await site.send(messages, headers))
            if at == 4:
                await site.pause()
    await site.pause()
    assert [len(found) for found in names.values()] == [1, 1] and names["parser"] != names["lexer"]
    threads = [row.thread for row in site.proxies[0].rows()]
    assert [one.rpartition(" ")[0] if "subagent" in one else one for one in threads] == [
        c[0] for c in calls
    ] * 2
    for topic, (name,) in names.items():
        assert (
            site.proxies[0].read(lambda reader, name=name: reader.conversation(name).title)
            == f"Fix the {topic}."
        )


@pytest.mark.parametrize("session", [aider_session, qwen_session])
async def test_two_such_sessions_at_once_keep_their_own_side_calls(alone, session):
    pairs = zip(session("parser"), session("lexer"), strict=True)
    names = [tuple([await alone.send(*one[1:]) for one in pair]) for pair in pairs]
    # A summary that keeps nothing does not say whose it is.
    assert len(set(names[:-1])) == 1 and len(set(names[0])) == 2


async def test_a_name_belongs_to_its_caller(start_proxy):
    keys = {"ann": "a" * 24, "bob": "b" * 24}
    settings = {"client_keys": keys, "budgets": {"each": {"usd": 0.00001, "per": "conversation"}}}

    async def send(proxy, caller, path="/v1/chat/completions"):
        headers = {"x-pleat-key": keys[caller], "x-pleat-conversation": "main"}
        response = await proxy.post({"model": "gpt-4o", "messages": JOB}, path, headers)
        return response.status == 200, response.headers["x-pleat-conversation"]

    proxy = await start_proxy(**settings)
    assert [await send(proxy, "ann"), await send(proxy, "ann")] == [(True, "main"), (False, "main")]
    assert await send(proxy, "bob") == (True, "main@bob")
    await proxy.stop()
    proxy = await start_proxy(**settings)
    assert [await send(proxy, "bob"), await send(proxy, "ann")] == [(False, "main@bob"), (False, "main")]
    assert await send(proxy, "bob", "/v1/embeddings") == (False, "main@bob")


@pytest.mark.parametrize(("name", "conversations"), [("", 2), ("main", 2), (UUID, 1)])
async def test_a_rotating_token_is_pointed_out(site, name, conversations):
    names = set()
    for at, history in enumerate(growing(agent_run(5, words=5))):
        names.add(
            await site.send(history, {"authorization": f"Bearer token-{at // 3}", "x-session-id": name})
        )
        if at == 2:
            await site.pause()
    await site.pause()
    assert len(names) == conversations
    (line,) = await eventually(lambda: site.proxies[0].logged("caller_changed"))
    assert "caller_identity" in line["detail"]["advice"]


async def test_sub_agents_and_side_calls_belong_to_their_session(site):
    codex = {"originator": "codex_exec", "session-id": "root"}
    named = {"x-codex-turn-metadata": '{"agent_name":"/root/look"}'}
    claude = {"x-claude-code-session-id": UUID}
    opencode = {"x-opencode-session-id": "ses_1"}
    for messages, headers in (
        (JOB, codex | {"thread-id": "root"}),
        (JOB, codex | {"thread-id": "child", "x-codex-parent-thread-id": "root"} | named),
        (JOB, codex | {"thread-id": "nested", "x-codex-parent-thread-id": "child"}),
        (JOB, codex | {"thread-id": "root", "x-codex-turn-metadata": '{"request_kind":"compaction"}'}),
        (JOB, claude),
        (JOB, claude | {"x-claude-code-agent-id": "a71"}),
        ([system("You are a title generator."), user("Generate a title:")], opencode),
        (JOB, opencode),
        (JOB, {"x-opencode-session-id": "ses_2", "x-parent-session-id": "ses_1"}),
    ):
        await site.send(messages, headers)
        if "child" in headers.values():
            await site.pause()
    await site.pause()
    assert [(row.conversation, row.thread) for row in site.proxies[0].rows()] == [
        *(("root", thread) for thread in ("main", "subagent look", "subagent nested", "side summary")),
        *((UUID, thread) for thread in ("main", "subagent a71")),
        *(("ses_1", thread) for thread in ("side title", "main", "subagent ses_2")),
    ]
    assert site.proxies[0].read(lambda reader: reader.conversation("ses_1").title) == JOB[1]["content"]


async def test_a_name_from_an_older_ledger_stays_its_callers(start_proxy, tmp_path):
    with open_store(Settings(data_dir=tmp_path / "data")) as store:
        store.write([call(conversation="main", caller="bob")])
    site = Site(start_proxy, [await start_proxy(caller_identity="ann")], restarts=False)
    assert await site.send(JOB, {"x-pleat-conversation": "main"}) == "main@ann"
