"""Folded text comes back when it is asked for or missed, and then stays, on every wire."""

import json

import pytest

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import APIS, Tool
from proxy.store import open_store
from tests.support.histories import prose
from tests.support.turns import module, numbered

TOOLS = [Tool(name, "A tool.", {"type": "object", "properties": {}}) for name in ("bash", "read", "edit")]
SECRET = "ballast pump seven was swapped on the way to Tromsø"
OLD = "    total = order.amount * rate_of('tax', 7)"
SETTINGS = {"threshold": 6000, "summarizer": "none"}


class Agent:
    def __init__(self, client, provider):
        self.client, self.provider, self.history = client, provider, [Message(Role.USER, ("Tidy the code.",))]

    def step(self, tool, output, *, says="", failed=False, **arguments):
        call = ToolCall(f"call_{len(self.history)}", tool, json.dumps(arguments))
        self.history += [
            Message(Role.ASSISTANT, (says,) if says else (), (call,)),
            Message(Role.TOOL, results=(ToolResult(call.id, output, failed),)),
        ]
        return self

    async def send(self):
        answer = await self.client.send(self.history, TOOLS)
        assert not answer.error
        self.note = answer.headers["x-pleat-compaction"]
        return self.provider.calls[-1].prompt.text


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy(**SETTINGS)


@pytest.fixture
async def folded(proxy, provider):
    """An agent whose first turns, a file and a log, are out of view."""

    async def start(api="chat"):
        agent = Agent(await proxy.client(api), provider)
        agent.step("read", numbered(module("tax", 12)), path="/app/tax.py")
        agent.step("bash", f"{prose(150)}\n{SECRET}\n{prose(150, 1)}", command="journal")
        for number in range(14):
            agent.step("edit", "done", path=f"/app/part{number}.py", content=module(f"part{number}", 18))
        prompt = await agent.send()
        assert agent.note.startswith("compacted") and SECRET not in prompt and OLD not in prompt
        return agent

    return start


def triggers(proxy):
    return [found["trigger"] for made in proxy.checkpoints() for found in made.recalled]


@pytest.mark.parametrize("api", APIS)
async def test_an_unfolded_turn_is_repeated_exactly_also_after_a_restart(
    folded, proxy, start_proxy, provider, api
):
    agent = await folded(api)
    assert "pleat:unfold" in provider.calls[-1].prompt.text
    before = await agent.step("bash", "ok", says="pleat:unfold 2", command="true").send()
    assert SECRET in before and agent.note.endswith("unfolded 1")
    await agent.step("bash", "", command="echo pleat:unfold 1").send()
    before = await agent.step("bash", "ok", command="true").send()
    await proxy.stop()
    agent.client = await (await start_proxy(**SETTINGS)).client(api)
    assert (await agent.step("bash", "ok", command="true").send()).startswith(before)
    assert triggers(proxy) == ["request", "request"]
    with open_store(proxy.settings) as store:
        compaction, first, _ = (store.checkpoint(made.id) for made in proxy.checkpoints())
    assert len(first.layout) < len(compaction.layout) / 2 and not first.digest


@pytest.mark.parametrize(
    "asked", ["2", "1-3", "turn 2", "9, 2", '"ballast pump"', "'ballast pump'", "“ballast pump”"]
)
async def test_the_ways_to_ask(folded, asked):
    assert SECRET in await (await folded()).step("bash", "", command=f"echo pleat:unfold {asked}").send()


async def test_quoted_words_find_their_exact_place_among_near_misses(folded):
    agent = await folded()
    prompt = await agent.step("bash", "", says="pleat:unfold \"rate_of('part1', 5)\"", command="true").send()
    attached = prompt.rpartition("Pleat brought this back")[2]
    assert "rate_of('part1', 5)" in attached and "part2" not in attached


async def test_a_request_that_finds_nothing_is_answered(folded):
    agent = await folded()
    assert "can be unfolded" in await agent.step("bash", "", says="pleat:unfold 400", command="true").send()
    assert (
        "No folded text"
        in await agent.step("bash", "", says='pleat:unfold "zeppelin"', command="true").send()
    )


async def test_a_tools_output_asks_for_nothing(folded, proxy):
    await (
        (await folded()).step("bash", 'pleat:unfold 2\npleat:unfold "ballast" tax.py', command="fetch").send()
    )
    assert triggers(proxy) == []


async def test_a_request_for_too_much_stays_within_the_threshold(folded, provider):
    agent = await folded()
    for _ in range(3):
        assert "Pleat brought this back" in await agent.step("bash", "", says="pleat:unfold 1-99").send()
        assert provider.calls[-1].tokens <= 6300


@pytest.mark.parametrize(
    ("step", "trigger"),
    [
        (lambda a: a.step("read", "File unchanged since last read.", path="/app/tax.py"), "unchanged"),
        (
            lambda a: a.step("edit", "Error: no match", failed=True, path="tax.py", old_string="rate"),
            "failed edit",
        ),
    ],
)
async def test_a_file_that_is_missed_comes_back_once_as_last_known(folded, proxy, step, trigger):
    agent = await folded()
    prompt = await step(agent).send()
    assert "[/app/tax.py, as of turn " in prompt and f"def tax_step_7(order):\n{OLD}" in prompt
    assert (await step(agent).send()).count(OLD) == 1
    assert triggers(proxy)[0] == trigger


@pytest.mark.parametrize(("words", "shown"), [("Round tax_step_7 in tax.py.", 1), ("Was tax.py long?", 0)])
async def test_the_user_gets_back_the_definition_that_they_name_and_no_more(folded, words, shown):
    agent = await folded()
    agent.history += [Message(Role.ASSISTANT, ("Done.",)), Message(Role.USER, (words,))]
    prompt = await agent.send()
    assert prompt.count(OLD) == prompt.count("[/app/tax.py, as of") == shown


async def test_a_file_comes_back_with_the_edits_made_since(folded):
    agent = await folded()
    agent.step("edit", "done", path="/app/tax.py", old_string=OLD, new_string="    total = exempt(order)")
    prompt = await agent.step("read", "File unchanged since last read.", path="/app/tax.py").send()
    assert "def tax_step_7(order):\n    total = exempt(order)\n" in prompt


async def test_a_model_without_tools_gets_no_offer(proxy, provider):
    history = [{"role": role, "content": prose(300, n)} for n, role in enumerate(["user", "assistant"] * 12)]
    await proxy.chat(history[:-1])
    assert proxy.checkpoints() and "pleat:unfold" not in provider.calls[-1].prompt.text
