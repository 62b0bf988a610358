import json

import pytest
from aiohttp import web
from genai_prices.data import providers
from pydantic_core import to_jsonable_python

from proxy.upstream.catalogue import Catalogue

MODEL = {"id": "gpt-4o", "match": {"equals": "gpt-4o"}, "prices": {"input_mtok": 1000, "output_mtok": 2000}}
LIST = [
    {"id": "openai", "name": "OpenAI", "api_pattern": "x", "model_match": MODEL["match"], "models": [MODEL]}
]
PAGES = {"list": json.dumps(LIST), "empty": "[]", "html": "<html>", "other": '[{"id": 1}]', "null": "null"}


@pytest.fixture
async def site(aiohttp_server):
    async def page(request):
        if request.match_info["name"] == "moved":
            raise web.HTTPFound("/list")
        text = PAGES.get(request.match_info["name"])
        return web.Response(text=text, status=200 if text else 404)

    app = web.Application()
    app.router.add_get("/{name}", page)
    return (await aiohttp_server(app)).make_url("/")


async def test_a_refreshed_list_prices_calls_from_the_next_start_until_it_is_reset(start_proxy, pleat, site):
    async def nanos_an_input_token():
        proxy = await start_proxy()
        await proxy.chat([{"role": "user", "content": "Hello"}])
        await proxy.stop()
        row = proxy.rows()[-1]
        return row.uncached_nanos // row.uncached_tokens

    assert "built into genai-prices" in (await pleat("prices")).stdout
    said = (await pleat("prices", "--refresh", "--from", site / "moved")).stdout
    assert "1 model " in said and "at their next start" in said
    assert "prices.json, refreshed on" in (await pleat("prices")).stdout
    assert await nanos_an_input_token() == 10**6
    assert "at their next start" in (await pleat("prices", "--reset")).stdout
    assert await nanos_an_input_token() == 2500


@pytest.mark.parametrize("name", ["empty", "html", "other", "null", "absent"])
async def test_a_bad_list_changes_nothing(pleat, site, tmp_path, name):
    (tmp_path / "saved.json").write_text(json.dumps(LIST), "utf-16")
    await pleat("prices", "--from", tmp_path / "saved.json")
    failed = await pleat("prices", "--from", (site / name).with_query(token="hush"), status=1)
    assert "unchanged" in failed.stderr and "hush" not in failed.stderr
    assert [json.loads(path.read_text()) for path in (tmp_path / "data").iterdir()] == [LIST]


async def test_mistakes_are_explained(pleat, tmp_path):
    assert "Cannot read" in (await pleat("prices", "--from", tmp_path / "absent", status=1)).stderr
    assert "not a valid URL" in (await pleat("prices", "--from", "http://", status=1)).stderr
    assert "one or the other" in (await pleat("prices", "--reset", "--from", "x", status=1)).stderr
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "prices.json").write_text("{")
    assert "is unreadable" in (await pleat("prices")).stdout


def test_a_published_list_gives_the_prices_that_genai_prices_has(tmp_path):
    published = to_jsonable_python(providers, fallback=vars, exclude_none=True)
    text = json.dumps({"units": {}, "providers": published})
    catalogue = Catalogue(tmp_path)
    catalogue.replace(text.replace('"or_"', '"or"').replace('"and_"', '"and"').encode())
    catalogue.load()
    built_in = Catalogue(tmp_path / "elsewhere")
    built_in.load()
    assert catalogue.source != built_in.source
    for name in (f"{provider.id}/{model.id}" for provider in providers for model in provider.models[::5]):
        read, expected = catalogue.find("", "", name), built_in.find("", "", name)
        assert (read and read.model) == (expected and expected.model)
