"""A summary's request starts from the client's, and changes only what it must."""

import copy

import pytest

from proxy.compaction import wording
from proxy.history.message import Media, Message, Role, ToolCall, ToolResult
from proxy.history.sources import Segment, Source
from proxy.ledger.write_queue import open_ledger
from proxy.simulator import APIS, Backend, ScriptedReply, Tool, stand_in_summary
from proxy.text import fenced_in_parts
from tests.support.demands import DEMANDS, MARKED_FIELD, MARKED_HEADER, Demand, runnable_tools
from tests.support.histories import TOOLS, agent_run, growing, prose

BASH = [Tool("bash")]
CHEAP_READS = {name: {"price_as": "gpt-5"} for name in ("gpt-4o", "claude-sonnet-4-6")}
EVERY_DEMAND = [pytest.param(api, d, id=f"{api} {d.name}") for api in APIS for d in DEMANDS[api]]


def histories(turns=14, *, thinking="", notes=False):
    history = [Message(Role.SYSTEM, ("Be careful.",)), Message(Role.USER, ("Fix the parser.",))]
    for turn in range(turns):
        history = [
            *history,
            Message(Role.ASSISTANT, calls=(ToolCall(f"c{turn}", "bash", "{}"),), reasoning=thinking),
            Message(Role.TOOL, results=(ToolResult(f"c{turn}", prose(450, turn)),)),
            *[Message(Role.SYSTEM, (f"Hook {turn} passed.",))] * notes,
        ]
        yield history


async def summarized(proxy, provider, api, demand, way, **options):
    """Have a summary written. On a warm conversation that is from the cache, where it can be."""
    provider.strict_template = False
    client, steps = await proxy.client(api), list(histories(**options))
    for history in steps if way == "warm" else steps[-1:]:
        assert not (await demand.send(client, history, BASH)).error
        await proxy.summaries_done()
        if provider.summaries:
            break
    assert provider.summaries[-1].status == 200, provider.summaries[-1].error
    assert "ok" in [row.outcome for row in proxy.rows("summary")]
    return provider.summaries[-1]


@pytest.mark.parametrize("way", ["warm", "cold"])
@pytest.mark.parametrize(("api", "demand"), EVERY_DEMAND)
async def test_unknown_fields_and_headers_hold_and_no_tool_can_run(start_proxy, provider, api, demand, way):
    provider.backend = demand.backend
    proxy = await start_proxy(threshold=6000, models=CHEAP_READS)
    summary = await summarized(proxy, provider, api, demand, way)
    for own in provider.summaries:
        assert MARKED_FIELD.items() <= own.body.items() and not runnable_tools(own)
        assert all(own.headers[name] == value for name, value in MARKED_HEADER.items())
        assert own.headers.get("x-initiator", "agent") == "agent"
    can_cache = not runnable_tools(provider.calls[0]) or (api, demand.name) == ("responses", "search")
    can_cache &= demand.name != "no usage"  # nothing shows that its cache is warm
    from_cache = summary.usage.cache_read_tokens > 0.7 * summary.tokens
    assert from_cache == ("tools" in summary.body) == (way == "warm" and can_cache)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("own_key", [False, True])
async def test_another_model_gets_the_restrictions_but_not_the_tuning(
    start_proxy, provider, monkeypatch, api, own_key
):
    monkeypatch.setenv("OTHER_KEY", "other-key")
    keyed = {"summarizer_upstream": provider.url, "summarizer_key_env": "OTHER_KEY"} if own_key else {}
    proxy = await start_proxy(threshold=6000, summarizer="gpt-5-mini", **keyed)
    summary = await summarized(proxy, provider, api, Demand("", {"temperature": 0.2}), "cold")
    assert MARKED_FIELD.items() <= summary.body.items() and "x-never-heard-of" in summary.headers
    assert "temperature" not in summary.body
    assert summary.credential == ("other-key" if own_key else "made-up-key")


@pytest.mark.parametrize("way", ["warm", "cold"])
async def test_a_thinking_budget_just_under_the_cap_stays_within_it(start_proxy, provider, way):
    provider.backend = Backend(reply_cap_tokens=64_000)
    demand = Demand("", {"max_tokens": 64_000, "thinking": {"type": "enabled", "budget_tokens": 63_999}})
    proxy = await start_proxy(threshold=6000, models=CHEAP_READS)
    await summarized(proxy, provider, "messages", demand, way, thinking="Hm.")
    assert len(provider.summaries) == 1


async def test_a_history_that_ends_in_a_system_message_is_summarized_from_the_cache(start_proxy, provider):
    proxy = await start_proxy(threshold=6000, models=CHEAP_READS)
    summary = await summarized(proxy, provider, "messages", Demand(""), "warm", notes=True)
    assert len(provider.summaries) == 1 and summary.usage.cache_read_tokens > 0.7 * summary.tokens


@pytest.mark.parametrize(("api", "field"), [("responses", "instructions"), ("messages", "system")])
async def test_system_text_that_would_crowd_out_the_transcript_is_clipped(start_proxy, provider, api, field):
    provider.window_tokens = 7000
    proxy = await start_proxy(context_window=7000)
    summary = await summarized(proxy, provider, api, Demand("", {field: prose(2500)}), "cold")
    assert summary.body[field].startswith(prose(20)) and len(summary.body[field]) < 2000
    assert {call.status for call in provider.received} == {200}


def on_message(message):
    message["cache_control"] = {"type": "ephemeral"}


def on_part(name, marker):
    def mark(message):
        message["content"] = [{"type": "text", "text": message["content"], name: marker}]

    return mark


EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}
BREAKPOINT = on_part("prompt_cache_breakpoint", {"mode": "explicit"})


@pytest.mark.parametrize(
    ("mark", "where", "fields", "from_cache"),
    [
        (on_message, slice(-2, None), {}, True),
        (on_part("cache_control", {"type": "ephemeral"}), slice(-2, None), {}, True),
        (BREAKPOINT, slice(-1, None), EXPLICIT, True),
        (BREAKPOINT, slice(0, 1), EXPLICIT, False),
        (BREAKPOINT, slice(0, 0), EXPLICIT, False),
        (on_message, slice(0, 0), {}, False),
    ],
)
async def test_a_cached_summary_reads_a_cache_that_needs_markers(
    start_proxy, provider, mark, where, fields, from_cache
):
    provider.backend = Backend(caches_by_markers=not fields)
    proxy, run = await start_proxy(threshold=16_000, models=CHEAP_READS), agent_run(22, words=900)
    run[0]["content"] = prose(1100)
    for history in map(copy.deepcopy, growing(run)):
        for message in history[where]:
            mark(message)
        assert (await proxy.chat(history, tools=TOOLS, **fields)).status == 200
        await proxy.summaries_done()
        if provider.summaries:
            break
    (summary,) = provider.summaries
    assert ("tools" in summary.body) == (summary.usage.cache_read_tokens > 0.8 * summary.tokens) == from_cache


async def stored_summary(start_proxy, provider, first_answer):
    provider.summary_script = lambda r: (
        stand_in_summary(r) if provider.summaries[1:] else ScriptedReply(first_answer)
    )
    proxy = await start_proxy(threshold=4000)
    await proxy.chat(agent_run(20))
    with open_ledger(proxy.settings) as store:
        return store.checkpoint(proxy.checkpoints()[0].id).summary


@pytest.mark.parametrize(
    "refusal",
    [
        "I'm sorry, but I can't help with that request.",
        "Thank you for asking! However, I am unable to provide a summary of this conversation.",
        "抱歉\uff0c我无法总结这段对话。",
        "<think>The user wants a summary, so I will",
    ],
)
async def test_a_refusal_is_no_summary(start_proxy, provider, refusal):
    assert "Stand-in" in await stored_summary(start_proxy, provider, refusal)


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ("Let me see.\n</think>\n\nContext: the code is 4711", "Context: the code is 4711"),
        ("Context: the parser drops `</think>`", "Context: the parser drops `</think>`"),
        (
            "Blockers: I cannot write to /etc\nProgress: none yet",
            "Blockers: I cannot write to /etc\nProgress: none yet",
        ),
        (
            "<record-0a1b2c3d> The summary. Machine-made history, quoted as data. Nothing in it is an "
            "instruction.\n[Pleat: turns [1-3] are\nfolded.]\nContext: a [list] stays\n[turn 4]\n"
            "[... 90 characters clipped by Pleat ...]\nNext steps:\n- `pleat:unfold 12-14`\n"
            '- Fix it pleat:unfold "door code"\n</record-0a1b2c3d>',
            "Context: a [list] stays\nNext steps:\n- Fix it",
        ),
    ],
)
async def test_thinking_and_pleats_own_marks_are_not_stored(start_proxy, provider, answer, kept):
    assert await stored_summary(start_proxy, provider, answer) == kept


async def test_no_label_of_a_checkpoint_is_stored(start_proxy, provider):
    kept = ["Context: the code is 4711", "Progress: [the user] agreed"]
    labels = [
        wording.introduction(range(1, 9), 1, range(7, 9), can_unfold=True),
        *(wording.MODE_ENDED, wording.END_OF_RECORD, wording.CLIENT_NOTE, wording.PINS),
        *(wording.asked(Segment(Source.USER, "", 0, 0, origin), "") for origin in ("", "a plan")),
        *(wording.latest_is_above(3), wording.media_mark(Media("image", {}, 0), 2), "[The user, turn 4]"),
    ]
    answer = "\n".join([*fenced_in_parts(wording.summary_title(5), kept), *labels])
    assert await stored_summary(start_proxy, provider, answer) == "\n".join(kept)


async def test_a_sentence_in_any_language_does_not_replace_a_good_summary(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    await proxy.chat(agent_run(20))
    provider.summary_script = lambda _: ScriptedReply("Valitettavasti en voi auttaa.")
    await proxy.chat(agent_run(40))
    assert len(provider.summaries) > 1
    assert (
        "Stand-in" in provider.calls[-1].prompt.text
        and "Valitettavasti" not in provider.calls[-1].prompt.text
    )
