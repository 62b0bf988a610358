"""A data folder of each stored format version opens whole, and its conversations carry on."""

import json
import tarfile
from pathlib import Path

import pytest

from proxy.store.migrations import MIGRATIONS
from proxy.transcripts.reading import Transcripts
from tests.formats.make import SETTINGS


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
async def test_a_stored_folder_carries_on(start_proxy, provider, tmp_path, version):
    with tarfile.open(Path(__file__).parent / f"{version}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    proxy = await start_proxy(**SETTINGS | {"threshold": "auto"})
    assert len(proxy.rows("client")) == 3 * 14 + 1
    assert [row.cost_nanos for row in proxy.rows() if row.conversation == "journal"] == [5]
    for api, call in json.loads((tmp_path / "calls.json").read_text()).items():
        history = "input" if api == "responses" else "messages"
        restored = json.loads(Transcripts(tmp_path / "data").load(api).request_body())
        assert len(restored[history]) == len(json.loads(call["sent"])[history])
        assert not (await (await proxy.client(api)).post(call["sent"].encode())).error
        assert provider.received[-1].raw.decode() == call["forwarded"]
