"""Every route of the official SDKs that can cost money leaves a row, and is refused once a cap is spent.

OpenAI's and Anthropic's methods are found by walking their clients, so that a new one is tried too.
"""

import asyncio
import inspect
import re
import time
from functools import cached_property, partial

import anthropic
import openai
import pytest
from aiohttp import web
from google import genai

from tests.support.histories import user
from tests.support.proxy import KEY, eventually

pytestmark = pytest.mark.filterwarnings("ignore")
# The methods that post, and that only keep things, count, or stop something.
FREE = re.compile(
    r"^(beta\.)?(files|uploads|assistants|skills|vaults|memory_stores|user_profiles|tunnels|webhooks|moderations)\."
    r"|^beta\.threads\.(create$|update|messages)|^beta\.agents\.vaults|^conversations\."
    r"|\.(cancel|pause|stop|archive|hangup|reject|ack|heartbeat|validate|count_tokens|count)$"
)
ACCOUNT = ("admin", "organization", "compliance", "with_raw_response", "with_streaming_response")
# Methods with several sets of required arguments, of which their signatures show none.
ONE_OF_SEVERAL = {
    "audio.voices.create": "prompt type",
    "beta.agents.automations.create": "run_at",
    "beta.agents.environments.files.create": "file_id",
}
FILE = ("a.bin", b"bytes")
ARGUMENTS = {"model": "gpt-4o", "messages": [user("Hi")], "input": "Hi", "max_tokens": 5, "requests": []}
ARGUMENTS |= {
    "file": FILE,
    "image": FILE,
    "video": FILE,
    "data": FILE,
    "audio_sample": FILE,
    "recording": FILE,
    "files": [FILE],
    "events": [],
    "tool_outputs": [],
}


def posting_methods(resource, prefix=""):
    for name, member in inspect.getmembers(type(resource)):
        if name.startswith("_") or name in ACCOUNT:
            continue
        if isinstance(member, cached_property):
            yield from posting_methods(getattr(resource, name), f"{prefix}{name}.")
        elif prefix and inspect.isfunction(member) and "_post" in inspect.unwrap(member).__code__.co_names:
            method = getattr(resource, name)
            needed = [p.name for p in inspect.signature(method).parameters.values() if p.default is p.empty]
            needed += ONE_OF_SEVERAL.get(prefix + name, "").split()
            yield prefix + name, partial(method, **{n: ARGUMENTS.get(n, "x") for n in needed})


def openai_calls(origin):
    client = openai.OpenAI(base_url=f"{origin}/v1", api_key="made-up", max_retries=0)
    reading = {
        "batches.list": client.batches.list,
        "responses.retrieve": partial(client.responses.retrieve, "x"),
    }
    return *by_cost(client), reading | {"files.delete": partial(client.files.delete, "x")}


def anthropic_calls(origin):
    client = anthropic.Anthropic(base_url=origin, api_key="made-up", max_retries=0)
    interrupt = partial(client.beta.sessions.events.send, "x", events=[{"type": "user.interrupt"}])
    return *by_cost(client), {"batches.list": client.messages.batches.list, "interrupt": interrupt}


def by_cost(client):
    found = dict(posting_methods(client))
    free = {name: call for name, call in found.items() if FREE.search(name)}
    return {name: call for name, call in found.items() if name not in free}, free


def gemini_calls(origin):
    options = {"base_url": origin, "retry_options": {"attempts": 1}}
    client = genai.Client(api_key="made-up", http_options=options)
    vertex = genai.Client(vertexai=True, api_key="made-up", http_options=options)
    model, image = "gemini-2.5-flash", {"image_bytes": b"png", "mime_type": "image/png"}
    text = {"model": model, "contents": "Hi"}
    paid = {
        "generate_content": lambda: client.models.generate_content(**text),
        "generate_content_stream": lambda: list(client.models.generate_content_stream(**text)),
        "embed_content": lambda: client.models.embed_content(**text),
        "vertex.generate_videos": lambda: vertex.models.generate_videos(
            model="veo-3", source={"prompt": "Hi"}
        ),
        "caches.create": lambda: client.caches.create(model=model, config={"contents": "Hi"}),
        "caches.update": lambda: client.caches.update(name="cachedContents/x", config={"ttl": "9s"}),
        "batches.create": lambda: client.batches.create(model=model, src="files/x"),
        "batches.create_embeddings": lambda: client.batches.create_embeddings(
            model=model, src={"file_name": "files/x"}
        ),
        "import_file": lambda: client.file_search_stores.import_file(
            file_search_store_name="fileSearchStores/x", file_name="files/x"
        ),
        "upload_to_store": lambda: client.file_search_stores.upload_to_file_search_store(
            file_search_store_name="fileSearchStores/x", file=__file__
        ),
        "auth_tokens.create": lambda: client.auth_tokens.create(),
        "interactions.create": lambda: client.interactions.create(model=model, input="Hi"),
        "vertex.generate_content": lambda: vertex.models.generate_content(**text),
        "vertex.embed_content": lambda: vertex.models.embed_content(
            model="text-embedding-005", contents="Hi"
        ),
        "vertex.generate_images": lambda: vertex.models.generate_images(model="imagen-4", prompt="Hi"),
        "vertex.edit_image": lambda: vertex.models.edit_image(
            model="imagen-4", prompt="Hi", reference_images=[]
        ),
        "vertex.upscale_image": lambda: vertex.models.upscale_image(
            model="imagen-4", image=image, upscale_factor="x2"
        ),
        "vertex.recontext_image": lambda: vertex.models.recontext_image(
            model="imagen-4", source={"prompt": "Hi"}
        ),
        "vertex.segment_image": lambda: vertex.models.segment_image(
            model="imagen-4", source={"image": image}
        ),
        "vertex.batches.create": lambda: vertex.batches.create(model=model, src="gs://bucket/x.jsonl"),
        "vertex.tunings.tune": lambda: vertex.tunings.tune(
            base_model=model, training_dataset={"gcs_uri": "gs://bucket/x"}
        ),
    }
    free = {
        "count_tokens": lambda: client.models.count_tokens(**text),
        "vertex.compute_tokens": lambda: vertex.models.compute_tokens(**text),
        "batches.cancel": lambda: client.batches.cancel(name="batches/x"),
        "interactions.cancel": lambda: client.interactions.cancel("x"),
        "files.upload": lambda: client.files.upload(file=__file__),
    }
    return (
        paid,
        free,
        {"batches.list": client.batches.list, "models.get": lambda: client.models.get(model=model)},
    )


@pytest.fixture
def bare_replies(provider):
    """Every reply is an empty object, but for a chat with `spend`, which costs a dollar."""

    async def answer(request, received):
        spends = b"spend" in received.raw and request.path.endswith("/chat/completions")
        return web.json_response({"usage": {"prompt_tokens": 400_000_000}} if spends else {})

    provider.intercept = answer


def fates(proxy, provider, now, calls):
    """What became of each call. Each is made at a second of its own, by which its rows are known."""
    tried = {}
    for name, call in calls.items():
        now[0], before, raised = now[0] + 1, len(provider.received), ""
        try:
            started = call()
            if name.endswith(".stream"):  # nothing is sent until it is entered
                with started:
                    pass
        except Exception as fault:  # some methods cannot use an empty reply
            raised = str(fault)
        tried[name] = (now[0] * 1000, len(provider.received) - before, raised)
    rows, found = proxy.rows(), {}
    for name, (at_ms, sent, raised) in tried.items():
        refusals = [row.outcome == "refused" for row in rows if row.at_ms == at_ms]
        known = {(1, (False,), False): "booked", (0, (True,), True): "refused", (1, (), False): "free"}
        found[name] = known.get((sent, tuple(refusals), "budget 'cap'" in raised), (sent, refusals, raised))
    now[0] += 1
    return found


@pytest.mark.parametrize(
    ("calls_of", "at_least"), [(openai_calls, 40), (anthropic_calls, 12), (gemini_calls, 20)]
)
async def test_paid_routes_are_booked_and_capped(start_proxy, provider, bare_replies, calls_of, at_least):
    now = [int(time.time())]
    proxy = await start_proxy(budgets={"cap": {"usd": 1000}}, budget_unpriced="allow", clock=lambda: now[0])

    async def all_but(fate, calls):
        found = await asyncio.to_thread(fates, proxy, provider, now, calls)
        return [(name, other) for name, other in found.items() if other != fate]

    paid, free, reading = await asyncio.to_thread(calls_of, proxy.origin)
    assert len(paid) >= at_least and free
    assert await all_but("booked", paid) == []
    assert all(row.cost_nanos != 0 for row in proxy.rows())
    await proxy.chat([user("spend")])
    assert await all_but("refused", paid) == []
    assert await all_but("free", free | reading) == []


@pytest.mark.parametrize("method", ["POST", "PUT"])
async def test_so_is_a_route_that_nobody_knows(start_proxy, provider, bare_replies, method):
    proxy = await start_proxy(budgets={"cap": {"usd": 1}}, budget_unpriced="allow")
    for status in (200, 429):
        async with proxy.http.request(method, f"{proxy.url}/dream/up", data=b"\0", headers=KEY) as reply:
            assert reply.status == status
        await proxy.chat([user("spend")])
    assert [(row.outcome, row.cost_nanos) for row in proxy.rows() if row.api == "other"] == [
        ("ok", None),
        ("refused", 0),
    ]


async def test_a_form_names_its_model(start_proxy, provider, bare_replies):
    proxy = await start_proxy()
    async with openai.AsyncOpenAI(base_url=proxy.url, api_key="made-up") as client:
        await client.audio.transcriptions.create(model="whisper-1", file=("a.wav", b"\1" * 300_000))
    assert proxy.rows()[0].request_model == "whisper-1" and b"\1" * 300_000 in provider.received[0].raw


async def test_a_client_that_gives_up_still_leaves_a_row(start_proxy, provider):
    async def hang(request, received):
        await asyncio.Event().wait()

    provider.intercept = hang
    proxy = await start_proxy()
    waiting = asyncio.create_task(proxy.post({"model": "gpt-image-1"}, "/v1/images/generations"))
    await eventually(lambda: provider.received)
    waiting.cancel()
    assert [(row.outcome, row.cost_nanos) for row in await eventually(proxy.rows)] == [("partial", None)]
