"""`pleat stop` and `pleat resume`, by command and by the API."""

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.ledger.stops import resume_command
from proxy.settings import Settings
from proxy.store import copy_records, open_store
from proxy.store.records import Stop
from tests.support.proxy import eventually
from tests.support.tokens import signed_in

HELLO = [{"role": "user", "content": "Hello"}]
KEYS = {"ann": "ann's long key", "bob": "bob's long key"}
ANN = {"x-pleat-key": KEYS["ann"], "x-pleat-conversation": "run-1", "x-pleat-tag": "night"}
BOB = {"x-pleat-key": KEYS["bob"], "x-pleat-conversation": "other", "x-pleat-tag": "day"}


def pleat(proxy, *arguments):
    where = ["--database", proxy.settings.database] if proxy.settings.database else []
    return CliRunner().invoke(main, [*arguments, "--data-dir", str(proxy.settings.data_dir), *where])


async def answers(proxy, status, headers=None):
    async def check():
        reply = await proxy.chat(HELLO, headers)
        return reply.status == status and reply

    return await eventually(check)


async def switch(proxy, route, body, headers=None):
    headers = signed_in(proxy.settings) | (headers or {})
    async with proxy.http.post(f"{proxy.origin}/pleat/api/{route}", json=body, headers=headers) as reply:
        return reply.status, await reply.json()


@pytest.mark.parametrize("named", [["run"], ["--tag", "night"], ["--caller", "ann"], ["--all"]])
async def test_a_stop_refuses_its_subject_on_every_replica_until_resumed(start_proxy, named):
    one, two = await start_proxy(client_keys=KEYS), await start_proxy(client_keys=KEYS)
    await answers(one, 200, ANN)
    assert "Stopped" in pleat(one, "stop", *named).output
    for proxy in (one, two):
        refusal = await answers(proxy, 429, ANN)
        assert refusal.headers["x-should-retry"] == "false"
        assert b"insufficient_quota" in refusal.data and b"pleat resume" in refusal.data
        assert (await proxy.chat(HELLO, BOB)).status == (429 if named == ["--all"] else 200)
    assert {(row.error_class, row.cost_nanos or 0) for row in one.rows() if row.outcome == "refused"} == {
        ("stopped", 0)
    }
    assert "Nothing is stopped" in pleat(one, "resume", *named).output
    await answers(two, 200, ANN)


async def test_a_stop_holds_from_the_first_call_after_a_restart_on_every_paid_route(start_proxy, provider):
    first = await start_proxy()
    pleat(first, "stop", "--all")
    await first.stop()
    proxy = await start_proxy()
    for path, body in {
        "/v1/chat/completions": {"model": "gpt-4o", "messages": HELLO},
        "/v1/responses": {"model": "gpt-4o", "input": "Hello"},
        "/v1/messages": {"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": HELLO},
        "/v1/embeddings": {"model": "text-embedding-3-small", "input": "Hello"},
    }.items():
        assert (await proxy.post(body, path)).status == 429
    assert (await proxy.post(b"{broken")).status == 429
    assert not provider.requests_seen
    assert "all calls, stopped since" in pleat(proxy, "stop").output


async def test_a_stopped_call_buys_no_summary_and_makes_no_checkpoint(start_proxy, provider):
    proxy = await start_proxy(threshold=2000)
    await switch(proxy, "stop", {"all": True})
    await answers(proxy, 429)
    sent = provider.requests_seen
    roles = ("user", "assistant")
    long = [{"role": roles[n % 2], "content": f"Step {n} went well. " * 60} for n in range(21)]
    assert (await proxy.chat(long)).status == 429
    assert provider.requests_seen == sent and not proxy.checkpoints()


async def test_the_commands_explain_what_they_cannot_do(start_proxy, tmp_path):
    proxy = await start_proxy()
    await proxy.chat(HELLO, ANN)
    for arguments, words in (
        (["stop", "nobody"], "No conversation starts with"),
        (["stop", "--tag", ""], "is empty"),
        (["stop", "--tag", "a", "--tag", "b"], "one at a time"),
        (["stop", "run-1", "--all"], "one at a time"),
        (["resume"], "Say what to resume"),
    ):
        result = pleat(proxy, *arguments)
        assert result.exit_code == 1 and words in result.output
    assert "No call has had that name" in pleat(proxy, "stop", "--tag", "nihgt").output
    assert "No call has had" not in pleat(proxy, "stop", "--tag", "night").output
    told = pleat(proxy, "resume", "last").output
    assert "no stop on the conversation 'run-1'" in told and "the tag 'night', stopped" in told
    assert pleat(proxy, "resume", "--all").output.count("Lifted") == 2
    elsewhere = CliRunner().invoke(main, ["stop", "--all", "--data-dir", str(tmp_path / "typo")])
    assert elsewhere.exit_code == 1 and "There is no ledger" in elsewhere.output


def test_a_name_in_the_advice_stays_one_argument():
    assert resume_command("conversation", "-x; ls") == "pleat resume -- '-x; ls'"


async def test_the_api_stops_lists_and_resumes(start_proxy):
    proxy = await start_proxy()
    await switch(proxy, "stop", {"tag": "night"})
    status, found = await switch(proxy, "stop", {"tag": "night"})
    assert status == 200 and [(stop["per"], stop["subject"]) for stop in found["items"]] == [("tag", "night")]
    async with proxy.http.get(f"{proxy.origin}/pleat/api/stops") as reply:
        assert await reply.json() == found
    await answers(proxy, 429, ANN)
    for bad in ({}, [], {"all": 1}, {"all": False}, {"tag": ""}, {"tag": 3}, {"tag": "a", "caller": "b"}):
        assert (await switch(proxy, "stop", bad))[0] == 400
    assert (await switch(proxy, "resume", {"tag": "night"}))[1]["items"] == []
    await answers(proxy, 200, ANN)


async def test_another_site_cannot_stop_calls(start_proxy):
    proxy, guarded = await start_proxy(), await start_proxy(admin_token="a long token")
    url, everything = f"{proxy.origin}/pleat/api/stop", {"all": True}
    for headers in ({"origin": "http://site.example"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert (await switch(proxy, "stop", everything, headers))[0] == 403
    async with proxy.http.post(
        url, data='{"all": true}', headers=signed_in(proxy.settings)
    ) as as_a_form_sends_it:
        assert as_a_form_sends_it.status == 415
    async with proxy.http.options(url, headers={"access-control-request-method": "POST"}) as preflight:
        assert "access-control-allow-origin" not in preflight.headers
    assert (await switch(guarded, "stop", everything, signed_in(proxy.settings)))[0] == 401
    assert "Nothing is stopped" in pleat(proxy, "stop").output
    own_page = {"origin": proxy.origin, "sec-fetch-site": "same-origin"}
    assert (await switch(proxy, "stop", everything, own_page))[0] == 200


def test_stops_are_kept_in_either_database_and_copied(store, tmp_path):
    stops = [Stop("tag", "night", 1), Stop("total", "", 2)]
    with open_store(Settings(data_dir=tmp_path / "source")) as source:
        for stop in stops:
            source.add_stop(stop)
        copy_records(source, store, lambda count: None)
    assert store.stops() == stops
    store.lift_stops(stops[:1])
    assert store.stops() == stops[1:]
