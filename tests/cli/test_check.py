import json
import socket

import pytest
from aiohttp import web

from tests.support.folders import files_in

MODELS = {"object": "list", "data": [{"id": "gpt-4o"}, {"id": "qwen3-coder", "max_model_len": 32768}]}


@pytest.fixture
async def upstream(aiohttp_server):
    """Like vLLM with a key: it has routes under /v1 only, and a web page under /site."""
    seen = []

    async def answer(request):
        seen.append((request.method, await request.read()))
        if request.path.startswith("/site"):
            return web.Response(text="<html>", content_type="text/html")
        if request.path.startswith("/moved"):
            raise web.HTTPPermanentRedirect("/v1/models")
        path = request.path.removeprefix("/open")
        if path not in ("/v1/models", "/v1/chat/completions", "/v1/models/an-alias"):
            raise web.HTTPNotFound
        public = request.path == "/open/v1/models"
        if not public and request.headers.get("authorization") != "Bearer right":
            return web.json_response({"error": {"message": "Incorrect API key"}}, status=401)
        if request.method == "POST":
            return web.json_response({"error": {"message": "model is required"}}, status=400)
        return web.json_response(MODELS if path == "/v1/models" else {"id": "gpt-4o"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    server = await aiohttp_server(app)
    yield str(server.make_url("")).rstrip("/")
    assert {body for method, body in seen if method != "GET"} <= {b"{}"}, "a request could have been billed"


@pytest.fixture
def check(pleat, upstream):
    """Returns each subject's level and text."""

    async def run(*arguments, base="/v1", status=0, **environ):
        flags = ["--upstream", upstream + base, "--json", *arguments]
        result = await pleat("check", *flags, status=status, **{"OPENAI_API_KEY": "right"} | environ)
        assert "Bearer" not in result.output
        found = json.loads(result.stdout)["findings"]
        return {one["subject"]: f"{one['level']}: {one['text']}" for one in found}

    return run


async def test_a_known_model_takes_the_catalogues_figures_and_nothing_is_written(check, tmp_path):
    found = await check("gpt-4o", PLEAT_DOWNLOAD_VOCABULARY="true")
    assert found["Upstream"].startswith("ok") and found["Model"].startswith("ok")
    assert "128,000 tokens, from genai-prices. Usable input: 119,808" in found["Window"]
    assert "auto, from the defaults. At most 110,223 tokens" in found["Threshold"]
    assert "input $2.50, cache read $1.25, output $10.00" in found["Prices"]
    assert "from genai-prices (openai, gpt-4o)" in found["Prices"]
    assert "`pleat serve` downloads" in found["Tokenizer"]
    assert not list(tmp_path.iterdir())


async def test_a_local_models_window_comes_from_its_server(check):
    found = await check("qwen3-coder", "--threshold", "50%", PLEAT_MODELS='{"x": {"price_as": "gpt-4o"}}')
    assert "32,768 tokens, from the server. Usable input: 24,576" in found["Window"]
    assert "50%, from the setting threshold. At most 12,288 tokens" in found["Threshold"]
    assert "download_vocabulary is off" in found["Tokenizer"]


async def test_the_settings_win_and_their_table_is_named(check, tmp_path, vocabulary):
    config = tmp_path / "pleat.toml"
    config.write_text(
        'context_window = "9k"\n[models."gpt-*"]\ncontext_window = "20k"\n'
        "input_usd_per_mtok = 0.075\noutput_usd_per_mtok = 3\n"
    )
    found = await check("gpt-4o", "--config", config)
    assert found["Window"] == 'ok: 20,000 tokens, from [models."gpt-*"]. Usable input: 20,000.'
    assert (
        'input $0.075, cache read $0.075, output $3.00 for a million tokens, from [models."'
        in found["Prices"]
    )
    assert found["Tokenizer"].startswith("ok: o200k_base, from ")


@pytest.mark.parametrize(
    ("arguments", "options", "subject", "words"),
    [
        ([], {"base": ""}, "Upstream", "lacks its /v1; write http"),
        ([], {"base": "", "OPENAI_API_KEY": ""}, "Upstream", "lacks its /v1"),
        ([], {"base": "/site"}, "Upstream", "not as a model API"),
        ([], {"base": "/moved"}, "Upstream", "redirects"),
        ([], {"OPENAI_API_KEY": "wrong"}, "Upstream", "refused the key in OPENAI_API_KEY"),
        ([], {"OPENAI_API_KEY": "wrong", "base": "/open/v1"}, "Upstream", "refused the key"),
        ([], {"OPENAI_API_KEY": "two\nlines"}, "Upstream", "line break"),
        (["gpt4o"], {}, "Model", "did you mean gpt-4o?"),
        (["zzz"], {}, "Model", "use one of gpt-4o, qwen3-coder."),
        ([], {"PLEAT_UPSTREAM_KEY_ENV": "HELD"}, "Settings", "HELD, but it is not set"),
        ([], {"PLEAT_UPSTREAM_KEY_ENV": "HELD", "HELD": "right"}, "Settings", "[client_keys]"),
        ([], {"PLEAT_CA_BUNDLE": "absent.pem"}, "Settings", "not a readable PEM file"),
        ([], {"PLEAT_RECALL_FOLDER": "absent"}, "Settings", "recall_folder"),
        (["gpt-4o"], {"PLEAT_MODELS": '{"*": {"price_as": "zzz"}}'}, "Prices", "price_as names zzz"),
        (["--database", "mysql://x"], {}, "Database", "not a PostgreSQL URL"),
    ],
)
async def test_a_mistake_gets_its_cause_and_fix(check, arguments, options, subject, words):
    found = await check(*arguments, status=1, **options)
    assert [name for name, text in found.items() if text.startswith("problem")] == [subject]
    assert words in found[subject]


async def test_what_cannot_be_known_is_a_note_and_no_problem(check):
    found = await check("an-alias")
    assert found["Model"].startswith("ok") and found["Window"].startswith("note: unknown")
    assert found["Prices"].startswith("note: unknown")
    assert "export OPENAI_API_KEY" in (await check(OPENAI_API_KEY=""))["Upstream"]


async def test_an_upstream_that_is_down_or_is_pleat_itself(pleat):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = unheard.getsockname()[1]
        flags = ["gpt-4o", "--upstream", f"http://127.0.0.1:{port}/v1"]
        text = (await pleat("check", *flags, status=1)).stdout
        assert "nothing accepts connections there" in text and "128,000 tokens" in text
        assert "Pleat's own address" in (await pleat("check", *flags, "--port", port, status=1)).stdout


async def test_a_server_without_a_list_of_models_is_checked_at_no_cost(pleat, provider):
    provider.keys = {"right"}
    flags = ["claude-sonnet-4-6", "--upstream", provider.url, "--anthropic-upstream", provider.origin]
    assert "did not refuse the key" in (await pleat("check", *flags, ANTHROPIC_API_KEY="right")).stdout
    wrong = await pleat("check", *flags, status=1, ANTHROPIC_API_KEY="wrong", OPENAI_API_KEY="right")
    assert "refused the key in ANTHROPIC_API_KEY" in wrong.stdout
    assert not any(received.usage for received in provider.received)


async def test_the_data_folder_and_database_are_read_and_left_as_they_were(check, start_proxy, tmp_path):
    proxy = await start_proxy()
    await proxy.chat([{"role": "user", "content": "Hello"}])
    await proxy.stop()

    before = files_in(tmp_path)
    assert (await check())["Database"].endswith("holds 1 call.")
    assert files_in(tmp_path) == before
    (tmp_path / "data" / "pleat.db").write_bytes(b"no database" * 100)
    assert "restore it from a backup" in (await check(status=1))["Database"]
    found = await check("--data-dir", tmp_path / "data" / "pleat.db" / "inside", status=1)
    assert "pleat.db is not a folder" in found["Data folder"]


async def test_an_empty_postgresql_database_stays_empty(check, postgres):
    url = postgres.new_database()
    for _ in range(2):
        assert (await check("--database", url))["Database"].endswith("will be set up at the first start.")


async def test_a_new_model_has_a_stand_in_and_a_remedy(check):
    text = (await check("claude-opus-99", status=1))["Prices"]
    assert text.startswith("note") and "go by the prices of claude-opus" in text and "--reprice" in text


@pytest.mark.parametrize(
    ("key", "status", "verdict"), [("right", 0, "did not refuse"), ("wrong", 1, "refused the key")]
)
async def test_gemini_is_checked_by_its_list_of_models(pleat, provider, key, status, verdict):
    async def models(request, received):
        assert (request.method, request.path) == ("GET", "/v1beta/models")
        if received.credential != "right":
            return web.json_response({"error": {"message": "API key not valid."}}, status=400)
        listed = {
            "name": "models/gemini-3.1-pro-preview",
            "inputTokenLimit": 1048576,
            "supportedGenerationMethods": [],
        }
        return web.json_response({"models": [listed]})

    async def only_gemini(request, received):
        return await models(request, received) if request.path.startswith("/v1beta/") else None

    provider.intercept = only_gemini
    flags = ["--upstream", provider.url, "--gemini-upstream", provider.origin]
    printed = (
        await pleat("check", "gemini-3.1-pro-preview", *flags, "--json", status=status, GEMINI_API_KEY=key)
    ).stdout
    assert verdict in printed and "input $2.00" in printed
    assert ("1,048,576 tokens, from the server" in printed) == (key == "right")


@pytest.mark.parametrize(
    ("flag", "key", "status", "verdict"),
    [
        ("--bedrock-upstream", "right", 0, "did not refuse the key in AWS_BEARER_TOKEN_BEDROCK"),
        ("--bedrock-upstream", "wrong", 1, "refused the key in AWS_BEARER_TOKEN_BEDROCK"),
        ("--vertex-upstream", "right", 0, "wants a key"),
    ],
)
async def test_a_cloud_is_checked_with_an_empty_call(pleat, provider, flag, key, status, verdict):
    provider.keys = ["right"]
    flags = ["--upstream", provider.url, flag, provider.origin, "--json"]
    assert verdict in (await pleat("check", *flags, status=status, AWS_BEARER_TOKEN_BEDROCK=key)).stdout
    assert [call.raw for call in provider.received if call.cloud] == [b"{}"]
