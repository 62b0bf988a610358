"""Plans' quotas, and `pleat status`."""

import json
import subprocess
import sys
import time

import pytest
from aiohttp import web
from click.testing import CliRunner

from proxy.cli import main
from proxy.locations import find_store
from proxy.reports import status_file
from proxy.reports.status import quota_states, status_output
from proxy.settings import Budget, Settings, load_settings
from proxy.store import open_store
from proxy.store.journal import Journal
from proxy.store.records import QuotaRecord
from proxy.wire.logins import Quota, read_quotas
from tests.support.ledger import NOON_MS, call
from tests.support.proxy import eventually

HELLO = [{"role": "user", "content": "Hello"}]
DOLLAR = 10**9
HOUR_MS = 3_600_000


def pleat(data_dir, *arguments):
    result = CliRunner().invoke(main, [*arguments, "--data-dir", str(data_dir)])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_codex_windows_are_named_by_their_length():
    headers = {
        "x-codex-primary-used-percent": "12.5",
        "x-codex-primary-window-minutes": "10080",
        "x-codex-primary-reset-at": "1800000000",
        "x-codex-secondary-used-percent": "0",
        "x-codex-secondary-window-minutes": "0",
    }
    assert read_quotas(headers) == [Quota("chatgpt", 10_080, 0.125, 1_800_000_000_000)]


@pytest.mark.parametrize("odd", ["", "soon", "nan", "inf", "-1", "1e300"])
def test_figures_that_make_no_sense_are_left_out(odd):
    start = "anthropic-ratelimit-unified-5h"
    assert read_quotas({f"{start}-utilization": odd}) == []
    assert read_quotas({f"{start}-utilization": "0", f"{start}-reset": odd}) == [
        Quota("claude", 300, 0, None)
    ]


def test_the_latest_reading_holds_until_its_reset(store):
    resets_ms = NOON_MS + HOUR_MS
    store.write([QuotaRecord("me", "claude", 300, ppm, resets_ms, NOON_MS + ppm) for ppm in (1, 3, 2)])
    with store.read() as reader:
        assert [state.used_share for state in quota_states(reader, NOON_MS)] == [3e-6]
        assert quota_states(reader, resets_ms) == []


@pytest.mark.parametrize("status", [200, 429])
async def test_a_quota_reaches_the_api_the_report_and_the_status(start_proxy, aiohttp_server, status):
    resets = int(time.time()) + 3600
    figures = {
        "5h-utilization": "0.62",
        "5h-reset": resets,
        "7d-utilization": "0.1",
        "7d-reset": resets + 10**5,
    }
    headers = {f"anthropic-ratelimit-unified-{name}": str(value) for name, value in figures.items()}

    async def answer(request):
        return web.json_response({"content": [], "stop_reason": "end_turn"}, status=status, headers=headers)

    app = web.Application()
    app.router.add_post("/v1/messages", answer)
    proxy = await start_proxy(anthropic_upstream=str((await aiohttp_server(app)).make_url("/v1")))
    body = {"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": HELLO}
    reply = await proxy.post(body, "/v1/messages", {"authorization": "Bearer sk-ant-oat01-made-up"})
    assert reply.headers["anthropic-ratelimit-unified-5h-utilization"] == "0.62"
    data_dir = proxy.settings.data_dir
    quotas = json.loads(pleat(data_dir, "report", "--json"))["quotas"]
    assert [(one["window"], one["used_share"]) for one in quotas] == [("5h", 0.62), ("7d", 0.1)]
    assert quotas[0]["resets_at_ms"] == resets * 1000 and "62%" in pleat(data_dir, "report")
    async with proxy.http.get(f"{proxy.origin}/pleat/api/quotas") as found:
        assert (await found.json())["items"] == quotas
    wanted = f"claude 5h 62%, resets {time.strftime('%H:%M', time.localtime(resets))}"
    await eventually(lambda: wanted in pleat(data_dir, "status"))


@pytest.mark.parametrize(("cents", "shown"), [(29, "29%"), (57, "57%"), (99.9, "99%"), (100, "100%")])
def test_a_share_is_rounded_down(store, cents, shown):
    store.write([call(cost_nanos=int(cents * DOLLAR / 100))])
    assert f"budget all {shown} of" in status_output(store, {"all": Budget(usd=1)}, NOON_MS + 9).line


def test_the_nearest_budget_is_that_of_a_live_subject(store):
    spends = [("old", 9), ("a", 1), ("b", 2), ("c", 1)]
    store.write(
        [
            call(at_ms=NOON_MS + n, conversation=name, cost_nanos=usd * DOLLAR)
            for n, (name, usd) in enumerate(spends)
        ]
    )
    budgets = {
        "run": Budget(usd=5, per="conversation"),
        "all": Budget(usd=100),
        "ci": Budget(usd=1, per="tag", only="ci"),
    }
    line = status_output(store, budgets, NOON_MS + 9).line
    assert line == "$13.00 today | saved $0.00 | budget run 40% of $5.00"


async def test_beside_a_server_the_status_has_its_budgets_and_loads_nothing_slow(start_proxy):
    proxy = await start_proxy(budgets={"daily": {"usd": 1, "period": "day"}})
    data_dir = proxy.settings.data_dir
    await proxy.chat(HELLO, {"x-pleat-conversation": "secret-name"})
    await eventually(lambda: json.loads(pleat(data_dir, "status", "--json"))["calls"] == 1)
    assert "secret-name" not in (data_dir / "status.json").read_text()

    script = f"""import sys
from proxy.cli import main
main(["status", "--data-dir", {str(data_dir)!r}], standalone_mode=False)
assert not {{"structlog", "rich", "aiohttp", "sqlite3"}} & set(sys.modules)"""
    line = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert line.count("\n") == 1 and "budget daily 0% of $1.00" in line
    assert status_file.load(proxy.settings, int(time.time() * 1000) + 60_000) is None


async def test_once_the_server_has_stopped_the_status_is_read_from_the_ledger(start_proxy):
    proxy = await start_proxy()
    data_dir = proxy.settings.data_dir
    await eventually((data_dir / "status.json").exists)
    await proxy.chat(HELLO, {"x-pleat-conversation": "mine"})
    await proxy.stop()
    totals = json.loads(pleat(data_dir, "report", "--json"))["totals"]
    assert json.loads(pleat(data_dir, "status", "--json"))["cost_usd"] == totals["cost_usd"] > 0
    pleat(data_dir, "forget", "mine", "--spend")
    assert pleat(data_dir, "status").startswith("$0.00 today")


def test_the_status_counts_the_rows_that_a_crash_left_in_the_journal(tmp_path):
    settings = Settings(data_dir=tmp_path)
    open_store(settings).close()
    Journal(settings).append(call(at_ms=int(time.time() * 1000), cost_nanos=2 * DOLLAR))
    assert pleat(tmp_path, "status").startswith("$2.00 today")


def test_without_a_ledger_the_status_is_zero_and_makes_none(tmp_path):
    assert pleat(tmp_path / "none", "status") == "$0.00 today | saved $0.00 | no server\n"
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_quick_way_finds_the_folder_that_the_settings_name(tmp_path, monkeypatch, encoding):
    file = tmp_path / "pleat.toml"
    file.write_text('Data-Dir = "~/books"\r\n', encoding)
    assert find_store(file, None, None).data_dir == load_settings(file).data_dir
    monkeypatch.setenv("PLEAT_DATA_DIR", "/elsewhere")
    assert find_store(file, None, None).data_dir == load_settings(file).data_dir
    assert find_store(file, "here", None).data_dir == load_settings(file, {"data_dir": "here"}).data_dir
