import json
import re

import pytest

from proxy.ledger.transcripts import Transcripts
from proxy.simulator import APIS, ScriptedReply, coding_run
from tests.support.proxy import eventually


def lines_of(proxy, name):
    return list(map(json.loads, Transcripts(proxy.settings.data_dir).path(name).read_text().splitlines()))


def unmarked(value):
    """Clients move cache markers, and a transcript keeps a message as it first came."""
    if isinstance(value, dict):
        return {key: unmarked(inner) for key, inner in value.items() if key != "cache_control"}
    return list(map(unmarked, value)) if isinstance(value, list) else value


async def test_no_transcript_is_kept_unless_asked_for(start_proxy, play, run_of):
    proxy = await start_proxy()
    await play(proxy, run_of("Go on."))
    await proxy.stop()
    assert not (proxy.settings.data_dir / "transcripts").exists()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_a_transcript_holds_each_message_once_and_gives_the_requests_back(
    start_proxy, provider, play, pleat, api, stream
):
    proxy = await start_proxy(transcripts=True, context_window=3000)
    run = coding_run(14, seed=2, file_functions=10, thinking=True)
    answers = await play(proxy, run, "job", api, stream=stream, key="secret-key-1234")
    await proxy.stop()

    files = Transcripts(proxy.settings.data_dir)
    text, lines = files.path("job").read_text(), lines_of(proxy, "job")
    thoughts = [message.reasoning for message in run.messages if message.reasoning]
    if api == "responses":  # there they come encrypted
        thoughts = re.findall(r'"encrypted_content":"(.+?)"', answers[-1].sent.decode())
    assert len(thoughts) == 13
    for said in [run.messages[0].text, run.messages[1].text, run.messages[-1].text, *thoughts]:
        assert text.count(said) == 1, said
    assert "secret-key-1234" not in text
    assert [path.stat().st_mode & 0o777 for path in files.path("job").parent.iterdir()] == [0o600, 0o600]

    markers = [line for line in lines if line["type"] == "compaction"]
    made = [found.id for found in proxy.checkpoints() if found.method != "recall"]
    assert [marker["checkpoint"] for marker in markers] == made and made
    metadata = json.loads(files.metadata_path("job").read_text())
    assert (metadata["model"], metadata["calls"]) == (provider.calls[0].model, 14)
    assert metadata["compactions"] == len(made)

    sent = {answer.headers["x-pleat-call-id"]: json.loads(answer.sent) for answer in answers}
    latest = await pleat("export", "--request", "job")
    assert unmarked(json.loads(latest.stdout)) == unmarked(json.loads(answers[-1].sent))
    for number, marker in enumerate(markers, 1):
        restored = await pleat("export", "--request", "job", "--at-compaction", number)
        assert unmarked(json.loads(restored.stdout)) == unmarked(sent[marker["call"]])
    assert files.load("job").messages[-1].text == run.messages[-1].text


@pytest.mark.parametrize("api", APIS)
async def test_an_exported_request_is_one_that_the_provider_accepts(start_proxy, play, pleat, api):
    proxy = await start_proxy(transcripts=True)
    await play(proxy, coding_run(8, file_functions=2, thinking=True), "job", api)
    await proxy.stop()
    body = (await pleat("export", "--request", "job")).stdout_bytes
    again = await start_proxy()
    assert (await (await again.client(api)).post(body)).error == ""


async def test_a_restart_a_retry_and_a_fork_only_append_what_is_new(start_proxy, provider):
    provider.script = lambda received: ScriptedReply(f"reply {received.number}")
    opening = [{"role": "user", "content": "opening words"}, {"role": "assistant", "content": "reply 1"}]
    headers = {"x-pleat-conversation": "job", "x-pleat-tag": "nightly"}
    first = await start_proxy(transcripts=True)
    await first.chat(opening[:1], headers)
    await first.chat([*opening, {"role": "user", "content": "left fork"}], headers)
    await first.stop()
    files = Transcripts(first.settings.data_dir)
    before = files.path("job").read_text()

    second = await start_proxy(transcripts=True)
    for words in ("left fork", "right fork"):
        await second.chat([*opening, {"role": "user", "content": words}], headers)
    await second.stop()
    after = files.path("job").read_text()
    assert after.startswith(before)
    assert [after.count(text) for text in ("opening words", "reply 1", "left fork", "right fork")] == [1] * 4
    assert [message.text for message in files.load("job").messages][2:] == ["right fork", "reply 4"]
    metadata = json.loads(files.metadata_path("job").read_text())
    assert (metadata["tag"], metadata["calls"], metadata["messages"]) == ("nightly", 4, 4)


async def test_a_call_notes_its_upstream(start_proxy, provider, play, run_of):
    proxy = await start_proxy(transcripts=True)
    await play(proxy, run_of(), "job")
    await proxy.stop()
    assert [line["origin"] for line in lines_of(proxy, "job") if line["type"] == "call"] == [provider.origin]


async def test_a_half_written_last_line_is_dropped_wherever_it_ends(start_proxy, play, run_of):
    proxy = await start_proxy(transcripts=True)
    await play(proxy, run_of("Weiter.", last_words="Größe {geprüft} 完了"), "job")
    await proxy.stop()
    files = Transcripts(proxy.settings.data_dir)
    whole = files.path("job").read_bytes()
    for end in range(whole.rindex(b"\n", 0, -1) + 1, len(whole) - 1):
        files.path("job").write_bytes(whole[:end])
        assert files.load("job").messages[-1].text == "Weiter."

    again = await start_proxy(transcripts=True)
    await play(again, run_of("Weiter.", "Noch mehr."), "job")
    await again.stop()
    assert [message.text for message in files.load("job").messages][-2:] == ["Noch mehr.", "All done."]


@pytest.mark.parametrize("damage", [b'{"type": "mess', b"\xff\xfe", b"[]", b'{"type":"message","id":"x"}'])
async def test_damage_in_the_middle_is_an_error_that_names_the_line(start_proxy, play, run_of, pleat, damage):
    proxy = await start_proxy(transcripts=True)
    await play(proxy, run_of("Go on."), "job")
    await proxy.stop()
    path = Transcripts(proxy.settings.data_dir).path("job")
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:2], damage, *lines[3:]]))
    for command in (["export", "--request"], ["handoff"], ["analyze", "--no-model"]):
        assert f"{path}, line 3: " in (await pleat(*command, "job", status=1)).stderr


async def test_odd_names_and_text_stay_inside_the_folder_and_come_back_exact(start_proxy, pleat):
    proxy = await start_proxy(transcripts=True)
    messages = [{"role": "user", "content": "half \ud83d, NUL \0, separators \u2028 \x85 \r\n"}]
    await proxy.chat(messages, {"x-pleat-conversation": "../../Notes"}, seed=10**30)
    folder = proxy.settings.data_dir / "transcripts"
    await eventually(lambda: list(folder.glob("Notes_*.json")))
    await proxy.stop()
    exported = json.loads((await pleat("export", "--request", "last")).stdout)
    assert exported == {"model": "gpt-4o", "seed": 10**30, "messages": messages}


async def test_a_cleared_result_keeps_its_first_text(start_proxy, provider, run_of):
    proxy = await start_proxy(transcripts=True)
    steps = [("bash", {"command": "ls"}, "a.py b.py"), ("bash", {"command": "pwd"}, "/repo")]
    cleared = [(*steps[0][:2], "[Old tool result content cleared]"), steps[1]]
    client = await proxy.client()
    for history in (run_of(steps[0]).messages[:-1], run_of(*cleared).messages[:-1]):
        await client.send(history, headers={"x-pleat-conversation": "job"})
    await proxy.stop()
    messages = Transcripts(proxy.settings.data_dir).load("job").messages
    assert [result.text for message in messages for result in message.results] == ["a.py b.py", "/repo"]
