"""Caps on bytes, on images and on the tokens of one request: learned from a refusal, and then met."""

from dataclasses import replace

import pytest
from aiohttp import web

from proxy.history.message import Message, Role
from proxy.simulator import APIS, Limits, ScriptedReply, coding_run
from proxy.simulator.backends import images_in
from proxy.upstream import limits
from proxy.wire.errors import LimitKind
from tests.support.histories import agent_run, play, prose, user
from tests.support.screenshots import TASK, TOOLS, image, image_data, step, take_screenshots

SHOT_BYTES = 4000
CAPS = {
    "bytes": Limits(body_bytes=45_000),
    "nginx": Limits(body_bytes=30_000, behind_nginx=True),
    "images": Limits(images=5),
    "one image": Limits(images=1),
}


def refusals(provider):
    return [received.error for received in provider.received if received.status != 200]


async def run_screenshots(proxy, provider, api, steps=24, thinking=""):
    """Every call goes through with its newest screenshot, and extends the last unless it says otherwise."""
    client, previous = await proxy.client(api, stream=True), []
    async for number, answer in take_screenshots(client, provider, steps, SHOT_BYTES, thinking):
        assert not answer.error, number
        sent = provider.calls[-1]
        assert TASK in sent.prompt.text
        assert not number or image_data(number, SHOT_BYTES).encode() in sent.raw
        blocks = [replace(block, marker_seconds=0) for block in sent.prompt.blocks]
        assert (
            answer.headers["x-pleat-compaction"].startswith("compacted")
            or blocks[: len(previous)] == previous
        )
        previous = blocks
    return provider.calls[-1]


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("api", [*APIS, "gemini"])
async def test_old_screenshots_are_folded_and_the_text_stays(start_proxy, provider, api, cap):
    provider.limits = CAPS[cap]
    last = await run_screenshots(await start_proxy(), provider, api)
    assert 1 <= len(refusals(provider)) <= 2
    assert all(f"V{number * 7919}." in last.prompt.text for number in range(1, 25))
    assert "image of turn 2 " in last.prompt.text
    assert not provider.summaries


@pytest.mark.parametrize("cap", CAPS)
async def test_screenshots_with_signed_thinking(start_proxy, provider, cap):
    provider.limits = CAPS[cap]
    await run_screenshots(await start_proxy(), provider, "messages", thinking="Look at the form.")
    assert 1 <= len(refusals(provider)) <= 2


@pytest.mark.parametrize(("api", "thinking"), [*((api, "") for api in APIS), ("messages", "Look.")])
@pytest.mark.parametrize("cap", ["images", "nginx"])
async def test_a_folded_screenshot_is_unfolded_within_the_cap(start_proxy, provider, api, thinking, cap):
    steps = 11 if cap == "images" else 13
    provider.limits, proxy = CAPS[cap], await start_proxy(summarizer="none")
    client, history = await proxy.client(api), [Message(Role.USER, (TASK,))]
    for number in range(1, steps + 8):
        reply, *results = step(api, number, SHOT_BYTES, thinking)
        reply.parts = ("pleat:unfold 2",) if number == steps else reply.parts
        provider.script = lambda _, reply=reply: ScriptedReply(reply.text, reply.calls, reply.reasoning)
        assert not (await client.send(history, TOOLS)).error
        if number >= steps:
            shown = image_data(2, SHOT_BYTES).encode() in provider.calls[-1].raw
            assert shown == (number == steps + 1) or steps + 1 < number < steps + 7
        history += [reply, *results]
    assert len(refusals(provider)) == 1


async def test_a_documented_cap_is_met_without_a_refusal(start_proxy, provider, monkeypatch):
    assert limits.documented_limit("https://api.anthropic.com/v1", LimitKind.BYTES).amount == 32_000_000
    assert limits.documented_limit(provider.url, LimitKind.BYTES) is None
    monkeypatch.setitem(limits._DOCUMENTED, "127.0.0.1", {LimitKind.BYTES: 45_000})
    provider.limits = CAPS["bytes"]
    await run_screenshots(await start_proxy(), provider, "messages")
    assert not refusals(provider)


async def test_a_restart_keeps_the_folded_prompt(start_proxy, provider):
    provider.limits = CAPS["images"]
    history = [
        Message(Role.USER, (TASK,)),
        *(m for n in range(1, 9) for m in step("messages", n, SHOT_BYTES)),
    ]
    for _ in range(2):
        proxy = await start_proxy()
        assert not (await (await proxy.client("messages")).send(history, TOOLS)).error
        await proxy.stop()
    assert [call.status for call in provider.calls] == [400, 200, 200]
    assert provider.calls[1].raw == provider.calls[2].raw


async def test_the_tasks_own_image_outlasts_the_screenshots(start_proxy, provider):
    provider.limits = CAPS["images"]
    history = [Message(Role.USER, ("Make it look like this.", image("messages", 99, SHOT_BYTES)))]
    history += [m for n in range(1, 9) for m in step("messages", n, SHOT_BYTES)]
    assert not (await (await (await start_proxy()).client("messages")).send(history, TOOLS)).error
    assert image_data(99, SHOT_BYTES).encode() in provider.calls[-1].raw


@pytest.mark.parametrize("cap", ["images", "nginx"])
@pytest.mark.parametrize("api", APIS)
async def test_one_message_over_the_cap_keeps_its_last_images(start_proxy, provider, api, cap):
    provider.limits, proxy = CAPS[cap], await start_proxy()
    client = await proxy.client(api)
    history = [Message(Role.USER, ("Compare these.", *(image(api, n, SHOT_BYTES) for n in range(9))))]
    for _ in range(3):
        assert not (await client.send(history)).error
        assert (
            3 <= images_in(provider.calls[-1].body) < 9 and "Compare these." in provider.calls[-1].prompt.text
        )
        history += [Message(Role.ASSISTANT, ("They differ.",)), Message(Role.USER, ("Go on.",))]
    assert len(refusals(provider)) <= 2


async def test_screenshots_whose_place_no_text_can_take_are_folded_with_their_turns(start_proxy, provider):
    provider.limits, proxy = CAPS["images"], await start_proxy(summarizer="none")
    items = [{"role": "user", "content": TASK}]
    for n in range(14):
        shot = image("responses", n, SHOT_BYTES).part | {"type": "computer_screenshot"}
        items += [
            {"type": "computer_call", "call_id": f"c{n}", "action": {"type": "click", "x": n, "y": 1}},
            {"type": "computer_call_output", "call_id": f"c{n}", "output": shot},
        ]
        assert (await proxy.post({"model": "gpt-5", "input": items}, "/v1/responses")).status == 200
        assert provider.calls[-1].body["input"][-1] == items[-1]
    assert len(refusals(provider)) == 1


async def test_text_alone_can_be_over_a_cap_on_bytes(start_proxy, provider):
    provider.limits, proxy = CAPS["nginx"], await start_proxy()
    await play(proxy, agent_run(50))
    assert len(refusals(provider)) <= 2 and provider.summaries
    assert (await proxy.chat([user(prose(20_000))])).status == 200
    assert "clipped by Pleat" in provider.calls[-1].prompt.text


@pytest.mark.parametrize("api", APIS)
async def test_a_run_finishes_under_a_rate_cap(start_proxy, provider, api):
    provider.limits, run = Limits(tokens_per_minute=20_000), coding_run(45, seed=2)
    provider.script, proxy = run.script, await start_proxy()
    client = await proxy.client(api, stream=True)
    for history in run.histories():
        assert not (await client.send(history, run.tools)).error
    assert 1 <= len(refusals(provider)) <= 2 and provider.summaries
    assert {row.error_class for row in proxy.rows("attempt")} == {"overflow"}


async def test_a_rate_cap_above_the_window_does_not_widen_it(start_proxy, provider):
    provider.limits, proxy = Limits(tokens_per_minute=9000), await start_proxy()
    assert (await proxy.chat(agent_run(30))).status == 200
    assert proxy.rows("client")[-1].window_tokens <= 9000
    provider.window_tokens = 3000
    assert (await proxy.chat(agent_run(15, task="Another."))).status == 200
    assert proxy.rows("client")[-1].window_tokens == 3000


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        ("Rate limit reached on tokens per min (TPM): Limit 30000, Used 28000, Requested 9000.", {}),
        ("Too many tokens.", {}),
        ("Request too large on tokens per min (TPM): Limit 6000, Requested 16000.", {"max_tokens": 16_000}),
    ],
)
async def test_a_rate_limit_that_no_shorter_prompt_cures_is_only_relayed(start_proxy, provider, said, fields):
    async def limiting(request, received):
        return web.json_response({"error": {"message": said}}, status=429, headers={"retry-after": "7"})

    provider.intercept = limiting
    response = await (await start_proxy()).chat(agent_run(25), **fields)
    assert (response.status, response.headers["retry-after"], len(provider.received)) == (429, "7", 1)


async def test_a_warning_comes_well_before_max_body_bytes(start_proxy, provider):
    provider.limits, proxy = CAPS["images"], await start_proxy(max_body_bytes=60_000)
    warned_at = None
    async for number, answer in take_screenshots(await proxy.client("messages"), provider, 20, SHOT_BYTES):
        if answer.error:
            break
        warned_at = warned_at or (number if proxy.logged("nearing max_body_bytes") else None)
    assert answer.status == 413 and "PLEAT_MAX_BODY_BYTES=120000" in answer.error
    assert warned_at <= 0.75 * number and len(proxy.logged("nearing max_body_bytes")) == 1
    await proxy.stop()
    roomier = await start_proxy(max_body_bytes=120_000)
    assert not (await (await roomier.client("messages")).post(answer.sent)).error
