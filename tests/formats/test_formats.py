"""The data folder of each release, and one written today, opens whole, and its conversations carry on."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from proxy.handoff import load_handoff
from proxy.simulator import coding_run
from proxy.store import open_store
from proxy.transcripts.reading import Transcripts
from tests.formats.make import SETTINGS, make

ARCHIVES = sorted(path.name for path in Path(__file__).parent.glob("*.tar.gz"))


@pytest.fixture(params=[*ARCHIVES, "today"])
async def folder(request, tmp_path):
    if request.param == "today":
        return await make(tmp_path)
    with tarfile.open(Path(__file__).parent / request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        return archive.extractall(tmp_path)


@pytest.mark.usefixtures("folder")
async def test_a_stored_folder_carries_on(start_proxy, provider, tmp_path):
    proxy = await start_proxy(**SETTINGS | {"threshold": "auto"})
    assert len(proxy.rows("client")) == 3 * 14 + 1
    assert [row.cost_nanos for row in proxy.rows() if row.conversation == "journal"] == [5]
    for api, call in json.loads((tmp_path / "calls.json").read_text()).items():
        history = "input" if api == "responses" else "messages"
        restored = json.loads(Transcripts(tmp_path / "data").load(api).request_body())
        assert len(restored[history]) == len(json.loads(call["sent"])[history])
        assert not (await (await proxy.client(api)).post(call["sent"].encode())).error
        assert provider.received[-1].raw.decode() == call["forwarded"]

    await proxy.stop()
    shutil.rmtree(tmp_path / "data" / "transcripts")
    with open_store(proxy.settings) as store:
        handoff = load_handoff(proxy.settings, store, "chat")
    assert "made from the latest checkpoint" in handoff
    assert coding_run(14).messages[1].text in handoff
    assert "## Last successful step\n\nTurn " in handoff
