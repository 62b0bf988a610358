"""People who share one key share no summary and no conversation."""

import json
import re
import time
import uuid

import pytest

from proxy.simulator import ScriptedReply
from tests.support.histories import TOOLS, agent_run, assistant, prose, system, tool_turn, user

PRIMED = [
    message
    for number in range(20)
    for message in (user(f"Example {number}. {prose(150, number)}"), assistant(prose(150, -number)))
]
PRIMED_WITH_TOOLS = [*agent_run(20)[1:], assistant("Ready.")]
RECORDS = {"ada": "RECORD: Ada lives in Leeds.", "bob": "RECORD: Bob lives in Perth."}
AUDIENCES = {
    "user": lambda name: ({}, {"user": name}),
    "safety_identifier": lambda name: ({}, {"safety_identifier": name}),
    "metadata": lambda name: ({}, {"metadata": {"user_id": name}}),
    "tag": lambda name: ({"x-pleat-tag": name}, {}),
}


@pytest.fixture
def repeats_the_record(provider):
    def summary(received):
        shown = re.findall(r"RECORD: [^.]*\.", received.raw.decode())
        return ScriptedReply(f"Context: the customer was greeted. {' '.join(shown)}")

    provider.summary_script = summary


def compaction(response):
    assert response.status == 200, response.data
    return response.headers["x-pleat-compaction"].split()[0].rstrip(":")


@pytest.mark.parametrize("primed", [PRIMED, PRIMED_WITH_TOOLS], ids=["dialogue", "tools"])
@pytest.mark.parametrize("order", ["in turn", "interleaved"])
@pytest.mark.parametrize("clock", [False, True])
async def test_a_summary_never_brings_one_customers_record_to_another(
    start_proxy, provider, repeats_the_record, primed, order, clock
):
    """They even say the same things, and get the same replies."""
    proxy = await start_proxy(threshold=4000)
    calls = [(name, turn) for name in RECORDS for turn in range(4)]
    for minute, (name, turn) in enumerate(calls if order == "in turn" else sorted(calls, key=lambda c: c[1])):
        said = [user("Hi"), *[assistant("Hello"), user("Track my order")] * turn]
        text = f"It is 10:{minute if clock else 0:02}. {RECORDS[name]}"
        await proxy.chat([system(text), *primed, *said], tools=TOOLS)
        assert set(re.findall(r"RECORD: [^.]*\.", provider.calls[-1].raw.decode())) == {RECORDS[name]}
    assert any(b"the customer was greeted" in call.raw for call in provider.calls)


@pytest.mark.parametrize("primed", [PRIMED, PRIMED_WITH_TOOLS], ids=["dialogue", "tools"])
async def test_a_clock_in_the_system_text_keeps_its_checkpoint(start_proxy, provider, primed):
    outcomes = []
    for turn in range(4):
        proxy = await start_proxy(threshold=4000)
        said = [user("Hi"), *[assistant("Hello"), user("Go on")] * turn]
        outcomes.append(compaction(await proxy.chat([system(f"It is 10:0{turn}."), *primed, *said])))
        await proxy.stop()
    assert outcomes == ["compacted", "reused", "reused", "reused"] and len(provider.summaries) == 1


async def test_customers_with_one_system_text_and_no_names_share_a_summary(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    outcomes = [compaction(await proxy.chat([system(), *PRIMED, user(said)])) for said in ("Hi", "Hello")]
    assert outcomes == ["compacted", "reused"] and len(provider.summaries) == 1


@pytest.mark.parametrize("audience", AUDIENCES.values(), ids=AUDIENCES)
async def test_audiences_share_no_checkpoint(start_proxy, provider, audience):
    proxy, outcomes = await start_proxy(threshold=4000), []
    for name in ("ada", "bob", "ada"):
        headers, fields = audience(name)
        outcomes.append(compaction(await proxy.chat(agent_run(20), headers, **fields)))
    outcomes.append(compaction(await proxy.chat(agent_run(20))))
    assert outcomes == ["compacted", "compacted", "reused", "compacted"] and len(provider.summaries) == 3


@pytest.mark.parametrize("audience", AUDIENCES.values(), ids=AUDIENCES)
@pytest.mark.parametrize("restarts", [False, True])
async def test_audiences_that_begin_alike_are_conversations_of_their_own(start_proxy, audience, restarts):
    proxy, seen = await start_proxy(), {"ada": set(), "bob": set()}
    for length in (1, 3, 5, 7):
        for name, conversations in seen.items():
            said = ["Hi", "Hello", "Track my order", "Where to?", f"To {name}", "Done", "Thanks"]
            history = [(assistant if at % 2 else user)(text) for at, text in enumerate(said[:length])]
            headers, fields = audience(name)
            conversations.add((await proxy.chat(history, headers, **fields)).headers["x-pleat-conversation"])
        if restarts:
            await proxy.stop()
            proxy = await start_proxy()
    assert len(seen["ada"]) == len(seen["bob"]) == 1 and seen["ada"] != seen["bob"]


@pytest.mark.parametrize(
    "user_id",
    [
        lambda device, session: json.dumps({"device_id": device, "account_uuid": "", "session_id": session}),
        lambda device, session: f"user_{device}_account__session_{session}",
    ],
    ids=["json", "text"],
)
async def test_a_fork_keeps_its_checkpoint_under_a_new_session_id_tag_and_system_text(start_proxy, user_id):
    proxy, outcomes = await start_proxy(threshold=4000), []
    for number, device in enumerate(["laptop", "laptop", "desktop"]):
        session = str(uuid.UUID(int=number))
        headers = {"x-claude-code-session-id": session, "x-pleat-tag": f"run-0102-1200-00000{number}"}
        history = [
            system(f"The branch is b{number}."),
            *agent_run(20)[1:],
            *(tool_turn(20) if number else []),
        ]
        reply = await proxy.chat(history, headers, metadata={"user_id": user_id(device, session)})
        outcomes.append(compaction(reply))
    assert outcomes == ["compacted", "reused", "compacted"]


@pytest.mark.parametrize(("tool", "is_offered"), [("look_up_order", False), ("bash", True), ("exec", True)])
async def test_only_an_agent_with_a_shell_is_offered_unfolding(start_proxy, provider, tool, is_offered):
    history, tools = json.loads(json.dumps([agent_run(20), TOOLS]).replace('"bash"', f'"{tool}"'))
    proxy = await start_proxy(threshold=4000)
    assert compaction(await proxy.chat(history, tools=tools)) == "compacted"
    assert (b"pleat:unfold" in provider.calls[-1].raw) == is_offered


@pytest.mark.parametrize("audience", AUDIENCES.values(), ids=AUDIENCES)
async def test_a_conversation_from_before_audiences_goes_on_for_the_first_to_continue_it(
    start_proxy, monkeypatch, audience
):
    headers, fields = audience("ada")
    with monkeypatch.context() as released:
        released.setattr("proxy.server.calls.audience_of", lambda *_: b"")
        released.setattr("proxy.compactor.summaries.with_origin", lambda record_id, _: record_id)
        proxy = await start_proxy(threshold=4000, clock=lambda: time.time() - 60)
        before = await proxy.chat(agent_run(20), headers, **fields)
        await proxy.stop()
    for turns in (21, 22):
        proxy = await start_proxy(threshold=4000)
        after = await proxy.chat(agent_run(turns), headers, **fields)
        assert after.headers["x-pleat-conversation"] == before.headers["x-pleat-conversation"]
        assert compaction(after) == "reused"
        await proxy.stop()
    headers, fields = audience("bob")
    proxy = await start_proxy(threshold=4000)
    assert compaction(await proxy.chat(agent_run(22), headers, **fields)) == "compacted"
