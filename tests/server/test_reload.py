"""`pleat reload` and SIGHUP."""

import asyncio
import os
import signal

import aiohttp
import pytest
from aiohttp import web
from click.testing import CliRunner

from proxy.cli import main
from proxy.errors import UserError
from proxy.server.sockets import ask_to_reload, is_own_address
from proxy.settings import Settings, load_again
from proxy.settings.load import NEED_RESTART, changes
from proxy.simulator import Simulator
from tests.support.processes import command
from tests.support.proxy import eventually

HELLO = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


async def test_a_reload_applies_what_it_can_and_a_bad_file_changes_nothing(
    spawn_proxy, aiohttp_server, tmp_path
):
    file, posted, release = tmp_path / "pleat.toml", [], asyncio.Event()

    async def hook(request):
        posted.append((await request.json())["kind"])
        return web.Response()

    async def slow(request):
        posted.append("slow")
        await release.wait()
        return web.json_response({"choices": []})

    app = web.Application()
    app.add_routes([web.post("/hook", hook), web.post("/v1/chat/completions", slow)])
    mock = await aiohttp_server(app)
    file.write_text(f'client_keys.ann = "the old key"\nupstreams.x.url = "{mock.make_url("/v1")}"')
    process, origin = await spawn_proxy("--config", str(file))

    async def call(key, path="/v1", body=HELLO):
        headers = {"x-pleat-key": key, "authorization": "Bearer made-up"}
        async with aiohttp.request(
            "POST", f"{origin}{path}/chat/completions", json=body, headers=headers
        ) as reply:
            return reply.status

    async def reload(text):
        file.write_text(text)
        arguments = ["reload", "--config", str(file), "--data-dir", str(tmp_path / "data")]
        return await asyncio.to_thread(CliRunner().invoke, main, arguments)

    open_call = asyncio.create_task(call("the old key", "/u/x/v1"))
    await eventually(lambda: posted)
    for text, why in {
        "threshold = [": "not valid TOML",
        'treshold = "9k"': "did you mean threshold",
        'upstream_key_env = "NO_SUCH_VARIABLE"': "NO_SUCH_VARIABLE",
        'upstream_key_env = "PATH"': "need keys of their own",
        f'upstreams.me.url = "{origin}/v1"': "own address",
    }.items():
        result = await reload(text)
        assert result.exit_code == 1 and "Nothing was changed" in result.output and why in result.output
    assert (await call("the old key"), await call("the new key")) == (200, 401)

    async with Simulator() as other:
        good = f"""client_keys.ann = "the new key"
            upstreams.x.url = "{other.url}"
            webhook_url = "{mock.make_url("/hook")}"
            cache_bytes = "1MB"
            max_messages = 1
            budgets.all.usd = 50
            models."*" = {{ input_usd_per_mtok = 100000000, output_usd_per_mtok = 1 }}
        """
        result = await reload(good)
        assert result.exit_code == 0 and "These need a restart: cache_bytes." in result.output
        assert "client_keys" in result.output and "the new key" not in result.output
        assert await call("the old key") == 401
        assert await call("the new key", body=HELLO | {"messages": HELLO["messages"] * 2}) == 400
        assert await call("the new key", "/u/x/v1") == 200 and other.requests_seen
    assert await call("the new key") == 429  # at the new price, one call has used up the new budget
    await eventually(lambda: "budget_reached" in posted)
    async with aiohttp.request("GET", f"{origin}/pleat/api/budgets") as reply:
        assert [budget["name"] for budget in (await reply.json())["items"]] == ["all"]
    release.set()
    assert await open_call == 200

    async def is_open_to_all():
        return await call("any key") == 200

    file.write_text("")
    process.send_signal(signal.SIGHUP)
    await eventually(is_open_to_all)
    process.kill()
    await process.wait()
    assert "No `pleat serve` is running" in (await reload("")).output


async def test_a_reload_says_where_a_flag_wins_over_the_file(spawn_proxy, tmp_path):
    (file := tmp_path / "pleat.toml").write_text('threshold = "50k"')
    await spawn_proxy("--config", str(file), "--threshold", "50000")
    settings = Settings(data_dir=tmp_path / "data")
    assert "wins" not in await command(settings, "reload")
    file.write_text('threshold = "80k"')
    assert "--threshold wins over threshold in the file" in await command(settings, "reload")


def test_settings_that_need_a_restart_keep_their_running_values():
    running = Settings(port=1, models={"a": {}, "*": {}})
    found = changes(running, Settings(port=2, keep_turns=9, models={"*": {}, "a": {}}))
    assert (found.applied, found.need_restart) == (["keep_turns", "models"], ["port"])
    assert (found.settings.port, found.settings.keep_turns) == (1, 9)
    assert set(NEED_RESTART) <= set(Settings.model_fields)


def test_a_pipe_is_not_read_again_as_an_empty_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="restart Pleat"):
        load_again(tmp_path / "pipe", {})


@pytest.mark.parametrize("folder", ["data", "long" * 30], ids=["short path", "too long for a socket"])
async def test_a_reload_reaches_every_server_of_a_folder_and_tells_a_hung_one_from_a_dead_one(
    spawn_proxy, tmp_path, folder
):
    async def origins_that_answer(wait_seconds=20):
        results = await asyncio.to_thread(ask_to_reload, tmp_path / folder, wait_seconds)
        return [result and result.origin for result in results]

    first, first_origin = await spawn_proxy("--data-dir", str(tmp_path / folder))
    second, second_origin = await spawn_proxy("--data-dir", str(tmp_path / folder))
    assert await origins_that_answer() == [first_origin, second_origin]
    assert not [path for path in (tmp_path / folder).rglob("*") if path.stat().st_mode & 0o077]
    first.kill()
    await first.wait()
    second.send_signal(signal.SIGSTOP)
    assert await origins_that_answer(0.1) == [None]
    second.send_signal(signal.SIGCONT)
    assert await origins_that_answer() == [second_origin]
    second.terminate()
    await second.wait()
    assert not list((tmp_path / folder).glob("servers/*.sock"))


@pytest.mark.parametrize(
    ("url", "host", "is_own"),
    [
        ("http://localhost/v1", "0.0.0.0", True),
        ("http://127.0.0.1:80", "localhost", True),
        ("http://[::1]", "::", True),
        ("https://localhost", "127.0.0.1", False),
        ("http://127.0.0.2", "127.0.0.1", False),
        ("http://localhost", "192.0.2.1", False),
    ],
)
def test_pleats_own_address(url, host, is_own):
    assert is_own_address(url, host, 80) == is_own
