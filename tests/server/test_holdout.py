"""Which conversations are held out, and what the real proxy forwards for them."""

import asyncio
from collections import Counter

import pytest

from proxy.errors import UserError
from proxy.server.holdout import drawn
from proxy.server.sockets import ask_to_reload
from proxy.settings import Settings, load_settings
from proxy.simulator import Client, coding_run
from tests.support.histories import TOOLS, agent_run, compactions, growing, play, tool_turn
from tests.support.proxy import eventually
from tests.support.sessions import qwen_session

HALF = Settings(holdout_share=0.5)
NAMES = {
    group: [name for n in range(60) if drawn(name := f"run-{n}", HALF).group == group]
    for group in ("held_out", "compacted")
}
HELD, USUAL = NAMES["held_out"][0], NAMES["compacted"][0]


def named(name):
    return {"x-pleat-conversation": name}


def groups(proxy):
    return {(row.conversation, row.holdout_group) for row in proxy.rows()}


def test_the_share_is_drawn_by_a_hash_that_never_changes():
    assert "".join(drawn(f"run-{n}", HALF).group[0] for n in range(12)) == "hhhcchhhccch"
    for share in (0.02, 0.3, 1):
        settings = Settings(holdout_share=share)
        found = Counter(drawn(f"{n:016x}", settings).group for n in range(4000))
        assert found["held_out"] / 4000 == pytest.approx(share, abs=0.015)
    assert drawn(HELD, Settings()).group == drawn(HELD, Settings(holdout_share=1, shadow=True)).group == ""


def test_the_setting_is_read_as_people_type_it():
    for typed, share in {"0": 0, "0%": 0, "20%": 0.2, ".5": 0.5, "1": 1}.items():
        assert load_settings(environ={"PLEAT_HOLDOUT_SHARE": typed}).holdout_share == share
    for typed in ("20", "-0.1", "half", "nan"):
        with pytest.raises(UserError, match="a share from 0 to 100%"):
            load_settings(environ={"PLEAT_HOLDOUT_SHARE": typed})


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize(
    "rule", [{"threshold": 3000}, {"saving_floor_tokens": 2000, "saving_patience": 0.05}]
)
async def test_a_held_out_twin_goes_as_it_came_and_is_marked_on_the_same_call(
    start_proxy, provider, api, rule
):
    proxy = await start_proxy(holdout_share=0.5, summarizer="none", **rule)
    run = coding_run(24, file_functions=8)
    provider.script, untouched = run.script, {}
    for name in (USUAL, HELD):  # the second finds the first's checkpoints for its very history
        client, untouched[name] = await proxy.client(api), []
        for history in run.histories():
            answer = await client.send(history, run.tools, headers=named(name))
            untouched[name].append(provider.calls[-1].raw == answer.sent and not answer.error)
    assert all(untouched[HELD]) and not all(untouched[USUAL])
    assert answer.headers["x-pleat-compaction"].startswith("none: held out; ")
    due = {
        name: [row.turn for row in proxy.rows() if row.conversation == name and row.holdout_due]
        for name in untouched
    }
    assert 1 < due[HELD][0] == due[USUAL][0] <= untouched[USUAL].index(False) + 1


async def test_a_window_that_only_a_refusal_reveals_is_still_met(start_proxy, provider):
    provider.window_tokens = 4000
    proxy = await start_proxy(holdout_share=1, summarizer="none")
    responses = await play(proxy, agent_run(12), model="homemade")
    assert "held out; the window is unknown" in responses[3].headers["x-pleat-compaction"]
    assert compactions(responses) and [row.holdout_group for row in proxy.rows("attempt")] == ["held_out"]


async def test_without_a_window_the_threshold_stands_for_it_and_nothing_is_compared(start_proxy):
    proxy = await start_proxy(holdout_share=1, summarizer="none", threshold=2500)
    assert compactions(await play(proxy, agent_run(10), model="homemade"))
    assert not any(row.holdout_due for row in proxy.rows())


async def test_a_forced_compaction_and_a_count_of_tokens_follow_the_call(start_proxy, provider):
    proxy = await start_proxy(holdout_share=1, summarizer="none", threshold=2000)
    run, client = coding_run(10, file_functions=8), await proxy.client("messages")
    history = list(run.histories())[-1]
    body = {name: value for name, value in client.body(history, run.tools).items() if name != "max_tokens"}
    counted = await client.post(body, suffix="/count_tokens", headers=named("one"))
    assert provider.received[-1].raw == counted.sent
    forced = await client.send(history, run.tools, headers=named("one") | {"x-pleat-compact": "force"})
    assert forced.headers["x-pleat-compaction"].startswith("compacted")


async def test_both_groups_get_the_cache_markers_that_were_asked_for(start_proxy, provider):
    proxy = await start_proxy(holdout_share=0.5, add_cache_markers=True)
    for name in (HELD, USUAL):
        for history in growing(agent_run(2, task=name, words=900)):
            await proxy.chat(history, named(name), tools=TOOLS, model="anthropic/claude-sonnet-4.5")
        assert b"cache_control" in provider.calls[-1].raw
    assert groups(proxy) == {(HELD, "held_out"), (USUAL, "compacted")}


async def test_sub_agents_and_side_calls_go_with_their_session(start_proxy):
    proxy = await start_proxy(holdout_share=0.5)
    for topic in ("lexer", "parser", "printer", "compiler", "formatter", "translator"):
        for _, messages, headers in qwen_session(topic):
            assert (await proxy.chat(messages, headers, tools=TOOLS)).status == 200
    found = groups(proxy)
    assert len(found) == 6 and all(group == drawn(name, HALF).group for name, group in found)
    assert {row.thread.split()[0] for row in proxy.rows()} == {"main", "subagent", "side"}
    assert sum(row.tool_calls for row in proxy.rows() if row.thread.startswith("side")) == 0


async def test_no_conversation_changes_sides_with_the_share_a_restart_or_a_replica(
    start_proxy, store_settings
):
    proxies, expected = [], set()
    for step, (share, group) in enumerate([(0, ""), (1, "held_out"), (1e-6, "compacted"), (0, "")]):
        proxy = await start_proxy(
            holdout_share=share, threshold=1000, summarizer="none", database=store_settings.database
        )
        proxies.append(proxy)
        for begun in range(step + 1):
            history = growing(agent_run(8, task=f"Task {begun}."))
            for messages in history[:2] if begun == step else [history[4 + step]]:
                reply = await proxy.chat(messages, tools=TOOLS)
            if begun < step:
                assert reply.headers["x-pleat-compaction"].startswith("none: held out") == (begun == 1)
        expected.add((reply.headers["x-pleat-conversation"], group))
        await eventually(lambda: groups(proxy) == expected)  # noqa: B023
        if step % 2:
            await proxy.stop()


async def test_tool_errors_are_counted_once_and_only_in_a_group(start_proxy):
    failing = tool_turn(7, "Traceback (most recent call last):\nValueError: no", "fine", "Exit code: 2")
    for share, expected in ((0, (0, 0)), (1, (5, 2))):
        proxy = await start_proxy(holdout_share=share)
        await play(proxy, [*agent_run(2, words=5), *failing], headers=named(str(share)))
        rows = [row for row in proxy.rows() if row.conversation == str(share)]
        assert (sum(row.tool_calls for row in rows), sum(row.tool_errors for row in rows)) == expected


async def test_a_reload_takes_up_the_share_for_new_conversations_only(spawn_proxy, tmp_path):
    config = tmp_path / "pleat.toml"
    config.write_text("discover_window = false")
    _, origin = await spawn_proxy("--config", str(config))
    notes = {}
    async with Client(f"{origin}/v1") as client:
        first, second, *_ = coding_run(3).histories()
        await client.send(first, headers=named("old"))
        config.write_text('discover_window = false\nholdout_share = "100%"')
        (outcome,) = await asyncio.to_thread(ask_to_reload, tmp_path / "data", 20)
        assert outcome.applied == ["holdout_share"]
        for name in ("old", "new"):
            notes[name] = (await client.send(second, headers=named(name))).headers["x-pleat-compaction"]
    assert "held out" in notes["new"] and "held out" not in notes["old"]
