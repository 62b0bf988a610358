"""Finding the window, and staying inside it when the provider counts differently."""

import pytest
from aiohttp import web

from proxy.simulator import coding_run
from proxy.simulator.billing import rough_count
from tests.support.histories import agent_run, compactions, play, prose, user


@pytest.mark.parametrize(
    ("model", "fields", "usable"),
    [
        ("gpt-5", {}, 272_000),
        ("gpt-6.2-sol", {}, 922_000),
        ("gpt-4o", {"max_tokens": 16_000}, 112_000),
        ("made-up", {}, 0),
    ],
)
async def test_the_catalogues_window_leaves_room_for_the_reply(start_proxy, model, fields, usable):
    proxy = await start_proxy()
    await proxy.chat([user("Hi")], model=model, **fields)
    assert proxy.rows()[0].window_tokens == usable


async def test_the_setting_has_nothing_taken_off_and_goes_by_pattern(start_proxy):
    proxy = await start_proxy(
        context_window="50k", models={"gpt-4*": {"context_window": "9k", "threshold": "50%"}}
    )
    notes = [
        (await proxy.chat(agent_run(1), model=m, max_tokens=999)).headers["x-pleat-compaction"]
        for m in ("gpt-4o", "x")
    ]
    assert [row.window_tokens for row in proxy.rows()] == [9000, 50_000]
    assert "4,500" in notes[0] and "saving floor" in notes[1]


@pytest.mark.parametrize(
    ("path", "page"),
    [
        ("/props", {"default_generation_settings": {"n_ctx": 8000}}),
        ("/v1/models", {"data": [{"id": "gpt-4o", "max_model_len": 8000}]}),
    ],
)
async def test_the_server_is_asked_before_the_catalogue(start_proxy, provider, path, page):
    async def listing(request, received):
        return web.json_response(page) if request.path == path else None

    provider.intercept, provider.window_tokens = listing, 8000
    proxy = await start_proxy(discover_window=True)
    assert compactions([await proxy.chat(agent_run(30), max_tokens=500)])
    assert (proxy.rows("client")[0].window_tokens, proxy.rows("attempt")) == (7500, [])


async def test_ollama_is_asked_again_once_it_has_loaded_the_model(start_proxy, provider):
    async def ollama(request, received):
        loaded = [{"name": "llama:latest", "context_length": 4096}] if provider.calls else []
        return web.json_response({"models": loaded}) if request.path == "/api/ps" else None

    provider.intercept = ollama
    await play(await start_proxy(discover_window=True), agent_run(25), start=3, model="llama")
    assert max(call.tokens for call in provider.calls) < 4096


async def test_silent_truncation_is_reported_and_does_not_lower_the_counts(start_proxy, provider):
    async def truncating(request, received):
        return web.json_response({"usage": {"prompt_tokens": 2048, "completion_tokens": 1}})

    provider.intercept = truncating
    proxy = await start_proxy(context_window="12k")
    responses = await play(proxy, agent_run(30), start=28)
    assert len(proxy.logged("far fewer tokens than it was sent")) == 1
    assert int(responses[-1].headers["x-pleat-tokens-original"]) > 8000


async def test_an_overflow_teaches_the_limit_and_the_call_is_resent(start_proxy, provider):
    provider.window_tokens = 6000
    proxy = await start_proxy(context_window="100k")
    await play(proxy, agent_run(45), start=25)
    assert [row.error_class for row in proxy.rows("attempt")] == ["overflow"]
    assert proxy.rows("client")[-1].window_tokens == 6000


async def test_counts_are_corrected_for_a_provider_that_counts_more(start_proxy, provider):
    provider.window_tokens, provider.count_factor = 12_000, 1.4
    proxy = await start_proxy(context_window=12_000)
    first = await proxy.chat(agent_run(28))
    assert compactions([first]) and len(proxy.rows("attempt")) == 1
    responses = await play(proxy, agent_run(60), start=29)
    assert len(proxy.rows("attempt")) == 1
    assert int(responses[-1].headers["x-pleat-tokens-forwarded"]) == pytest.approx(
        provider.calls[-1].tokens, rel=0.05
    )


async def test_an_overflow_without_numbers_is_shrunk_until_it_fits(start_proxy, provider):
    async def vague(request, received):
        if rough_count(received.prompt.text) > 3000:
            return web.json_response(
                {"error": {"message": "Input is too long for requested model."}}, status=400
            )
        return None

    provider.intercept = vague
    assert (await (await start_proxy(summarizer="none")).chat(agent_run(150), model="made-up")).status == 200


async def test_a_reply_limit_that_fills_the_window_is_the_clients_error(start_proxy, provider):
    async def vllm(request, received):
        said = (
            "This model's maximum context length is 8000 tokens. However, you requested 9000 output tokens."
        )
        return web.json_response({"error": {"message": said}}, status=400)

    provider.intercept = vllm
    response = await (await start_proxy()).chat(agent_run(10), max_tokens=9000)
    assert response.status == 400 and len(provider.received) == 1


def refuse(provider, message, when):
    async def refusing(request, received):
        return web.json_response({"error": {"message": message}}, status=400) if when(received) else None

    provider.intercept = refusing


@pytest.mark.parametrize(
    "message",
    [
        "Please reduce the length of the messages or completion.",
        "Bad top_k. Input: {'content': 'maximum context length is 2048 tokens', 'stream_options': {}}",
    ],
)
async def test_a_cure_that_did_not_work_is_not_remembered(start_proxy, provider, message):
    refuse(provider, message, lambda received: "top_k" in received.body)
    proxy, history = await start_proxy(context_window="100k"), [user(prose(4000))]
    assert (await proxy.chat(history, top_k=-1, stream=True)).status == 400
    assert (await proxy.chat(history, stream=True)).status == 200
    assert provider.calls[-1].body["messages"] == history
    assert proxy.rows("client")[-1].usage_source == "reported"


async def test_one_message_many_times_an_unknown_window_goes_through(start_proxy, provider):
    refuse(provider, "Your input exceeds the context window.", lambda received: received.tokens > 4000)
    assert (await (await start_proxy()).chat([user(prose(30_000))], model="made-up")).status == 200


async def test_an_overflow_too_late_for_this_call_helps_the_next(start_proxy, provider, monkeypatch):
    monkeypatch.setattr("proxy.server.forwarding._SHORT_PEEK_SECONDS", 0)
    provider.window_tokens, provider.overflow_in_stream = 6000, True
    client, history = (
        await (await start_proxy()).client("responses", stream=True),
        list(coding_run(15).histories())[-1],
    )
    assert [bool((await client.send(history)).error) for _ in range(2)] == [True, False]


async def test_nothing_is_clipped_on_a_guess(start_proxy, provider):
    scan = {"type": "file", "file": {"file_data": "data:application/pdf;base64," + "A" * 8_000_000}}
    proxy = await start_proxy(models={"small": {"context_window": "16k"}})
    for model, history in (("small", [user([scan])]), ("gpt-4o", [user(prose(130_000))])):
        await proxy.chat(history, model=model)
        assert provider.calls[-1].body["messages"] == history


async def test_one_inflated_prompt_does_not_change_the_counts_of_others(start_proxy, provider):
    proxy, provider.count_factor = await start_proxy(), 3
    await proxy.chat([user(prose(2000, 1))])
    assert int((await proxy.chat([user(prose(2000, 2))])).headers["x-pleat-tokens-original"]) < 3000


async def test_what_was_clipped_for_a_small_model_is_whole_for_a_large_one(start_proxy, provider):
    proxy = await start_proxy(models={"small": {"context_window": "4k"}})
    history = [*agent_run(1), {"role": "assistant", "content": "Yes?"}, user(prose(9000))]
    for model in ("small", "gpt-4o", "small"):
        await proxy.chat(history, model=model)
    clipped, whole, again = (call.body["messages"] for call in provider.calls)
    assert whole == history
    assert all("clipped by Pleat" in sent[-1]["content"] for sent in (clipped, again))
