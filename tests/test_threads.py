"""A thread saves time and never changes a checkpoint; a fork is a thread of its own."""

import asyncio
import json
import random

import pytest

from proxy.bounded import Memory
from proxy.compaction import Case, Sizes, Summary, View, compact_for_limit, folded_corpora
from proxy.history.tokens import estimate_tokens
from proxy.settings import Settings
from proxy.threads import Threads
from proxy.wire import WIRES
from proxy.wire.reader import RequestReader
from tests.support.histories import TOOLS, agent_run, assistant, play, system, tool_turn, tool_turns, user

SETTINGS = Settings()


class Process:
    """As much of a proxy as reads a request and follows its thread."""

    def __init__(self):
        self.memory = Memory(2**26)
        self.reader, self.threads = RequestReader(SETTINGS, self.memory), Threads(self.memory)

    def follow(self, messages):
        request = self.reader.read(WIRES["chat"], json.dumps({"messages": messages}).encode(), b"caller")
        return request, self.threads.follow(request, "")

    def says(self, messages):
        """The checkpoint of this history, and the passages that recall would search."""
        request, thread = self.follow(messages)
        case = Case(View(request), Sizes(), Summary(), SETTINGS, estimate_tokens, 2500)
        compaction = compact_for_limit(case, "asked for", forced=True)
        corpora = folded_corpora(request.history, request.history.newest_start, 50, thread.corpora)
        return compaction and compaction.record.text, [corpus.passages for corpus in corpora]


def changed(messages, number, chance):
    """The history as a client might send it next."""
    results = [at for at, message in enumerate(messages) if message["role"] == "tool"]
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    step = tool_turn(number, words=40, command=f"cat part{number % 5}.txt")
    match chance.choice(["grow"] * 4 + ["rewind", "clear", "edit", "clock", "speak", "observe", "rename"]):
        case "rewind" if len(replies) > 3:
            return messages[: chance.choice(replies[2:])] + step
        case "clear" | "edit" as kind if results:
            at = chance.choice(results)
            text = "[Old tool result content cleared]" if kind == "clear" else f"edited {number}"
            return [*messages[:at], messages[at] | {"content": text}, *messages[at + 1 :], *step]
        case "clock":
            return [system(f"It is {number} o'clock."), *messages[1:], *step]
        case "speak":
            return [*messages, assistant(f"Done with {number}."), user(f"Now keep rule {number}.")]
        case "observe":
            return [*messages, assistant("```bash\nls\n```"), user(f"<returncode>0</returncode>\n{number}")]
        case "rename":
            return [m | {"name": f"ann{number}"} if m["role"] == "user" else m for m in messages] + step
    return messages + step


@pytest.mark.parametrize("seed", range(6))
def test_warm_equals_cold(seed):
    chance, warm = random.Random(seed), Process()
    forks = [[system(), user("Fix the parser."), assistant("Sure."), user("<returncode>0</returncode>\nok")]]
    for number in range(45):
        at = chance.randrange(len(forks))
        messages = changed(forks[at], number, chance)
        forks[at : at + 1] = [forks[at], messages] if chance.random() < 0.1 else [messages]
        if chance.random() < 0.1:  # some of what it remembers is evicted
            warm.memory.put(
                "filler", 1, warm.memory.limit_bytes - chance.randrange(warm.memory.used_bytes + 1)
            )
            warm.memory.put("filler", None, 0)
        assert warm.says(messages) == Process().says(messages)


def test_a_turn_is_parsed_once_and_a_fork_shares_its_trunk():
    process, trunk = Process(), agent_run(10)
    first = process.follow(trunk)[0].history.turns()
    for number in (20, 21):
        later = process.follow([*trunk, *tool_turn(number)])[0].history.turns()
        assert all(old is new for old, new in zip(first[1:], later[1:], strict=False))


def test_a_note_that_moves_along_is_noticed_and_forks_that_take_turns_are_not():
    moving, forking = Process(), Process()
    for turns in range(5, 9):
        _, noted = moving.follow([*agent_run(turns), user("The time is late.")])
        forks = [forking.follow([*agent_run(4), *tool_turns(at, at + turns)])[1] for at in (100, 200)]
    assert noted.settled_length == len(agent_run(8)) - 1
    assert [fork.settled_length for fork in forks] == [None, None]


async def test_two_forks_that_take_turns_each_get_what_they_ask_to_unfold(start_proxy, provider):
    proxy = await start_proxy(threshold=12_000, keep_turns=1, summarizer="none")
    trunk = agent_run(40, words=250, command="make")
    await play(proxy, trunk)
    forks, answered = [list(trunk), list(trunk)], []
    for turn in range(1, 8):
        for at, fork in enumerate(forks, 1):
            fork += tool_turn(100 * at + turn, "ok", command=f"echo pleat:unfold {turn}")
            assert (await proxy.chat(fork, tools=TOOLS)).status == 200
            answered.append(f"output {turn - 1}\n" in provider.calls[-1].body["messages"][-1]["content"])
    assert answered == [True] * 14


async def test_forks_count_their_trunk_once(start_proxy):
    proxy, model = await start_proxy(saving_floor_tokens=30_000), "gpt-6.2-sol"
    trunk = agent_run(60, words=330, command="curl localhost/page")
    await play(proxy, trunk, model=model)
    assert not proxy.rows("summary")

    async def fork(number):
        lengths = enumerate([30, 4000, 30, 30, 30, 30, 30], 100 * number)
        own = [message for at, words in lengths for message in tool_turn(at, words=words)]
        await play(proxy, [*trunk, *own], start=61, model=model)

    for number in range(1, 11):
        await fork(number)
    await asyncio.gather(*map(fork, range(11, 21)))
    await proxy.summaries_done()
    assert len(proxy.rows("summary")) == 1


async def test_forcing_compacts_a_long_history_at_first_sight(start_proxy):
    proxy = await start_proxy(summarizer="none")
    reply = await proxy.chat(agent_run(60, words=1200), {"x-pleat-compact": "force"})
    assert reply.headers["x-pleat-compaction"].startswith("compacted")


async def test_cache_bytes_bounds_all_that_is_remembered(start_proxy):
    proxy = await start_proxy(cache_bytes=200_000, threshold=3000, summarizer="none")
    for number in range(6):
        replies = await play(proxy, agent_run(15, task=f"Task {number}."))
        assert len({reply.headers["x-pleat-conversation"] for reply in replies}) == 1
    assert 100_000 < proxy.services.memory.used_bytes <= 200_000


async def test_a_rerun_shows_the_checkpoint_that_it_took_over(start_proxy):
    proxy = await start_proxy(threshold=3000, summarizer="none")
    for name in ("first", "rerun"):
        assert (await proxy.chat(agent_run(15), {"x-pleat-conversation": name})).status == 200
    (made,), (used,) = (
        proxy.read(lambda reader, name=name: reader.checkpoints(name)) for name in ("first", "rerun")
    )
    assert (used.id, used.conversation) == (made.id, "first")
