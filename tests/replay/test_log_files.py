"""Reading a log that is one JSON document."""

import gzip
import json
import random
import tracemalloc

import pytest

from proxy.replay.logs import documents as log_documents
from proxy.replay.logs.documents import ITEM, json_members
from proxy.replay.logs.reader import Unread

ITEMS = [
    {
        "role": "user",
        "n": 10**n,
        "text": f'{{"role": "x"}} é😀\\ ]}} {n}',
        "inner": {"a": [None, True, 1.5e-7]},
    }
    for n in range(8)
]
DOCUMENT = {"version": 123456789, "messages": ITEMS, "after": "the end"}


def members(path):
    return list(json_members(path, lambda item: "role" in item))


def is_json(text):
    try:
        return bool(json.loads(text, strict=False))
    except ValueError:
        return False


def items(found):
    return [one[1] for one in found if not isinstance(one, Unread) and one[0] == ITEM]


@pytest.mark.parametrize("chunk_chars", [1, 7, 50, 2**16])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gzip"])
@pytest.mark.parametrize("options", [{}, {"indent": 2, "ensure_ascii": False}])
def test_a_document_is_the_same_however_it_is_saved_and_read(
    tmp_path, monkeypatch, chunk_chars, encoding, options
):
    monkeypatch.setattr(log_documents, "_CHUNK_CHARS", chunk_chars)
    text, path = json.dumps(DOCUMENT, **options), tmp_path / "log"
    path.write_bytes(gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding))
    assert members(path) == [("version", 123456789), *((ITEM, item) for item in ITEMS), ("after", "the end")]


def test_a_file_cut_anywhere_keeps_its_whole_items_and_says_so(tmp_path):
    text, path = json.dumps(ITEMS[:3]), tmp_path / "log"
    for length in range(len(text)):
        path.write_text(text[:length])
        found = members(path)
        assert items(found) == [item for item in ITEMS if json.dumps(item) in text[:length]]
        assert any(isinstance(one, Unread) for one in found)


@pytest.mark.parametrize("chunk_chars", [20, 2**16])
def test_damage_in_the_middle_loses_only_the_items_that_it_touches(tmp_path, monkeypatch, chunk_chars):
    monkeypatch.setattr(log_documents, "_CHUNK_CHARS", chunk_chars)
    text, path, chance = json.dumps(DOCUMENT), tmp_path / "log", random.Random(1)
    for _ in range(300):
        at, length = chance.randrange(text.index("[") + 1, len(text)), chance.randrange(1, 30)
        path.write_text(damaged := text[:at] + chance.choice("\0x") * length + text[at + length :])
        found, whole = members(path), [item for item in ITEMS if json.dumps(item) in damaged]
        assert [item for item in items(found) if item in whole] == whole, damaged
        assert is_json(damaged) or any(isinstance(one, Unread) for one in found), damaged


def test_a_large_document_is_never_held_whole(tmp_path):
    path = tmp_path / "log"
    path.write_text(json.dumps({"messages": [{"role": "user", "text": "x" * 10_000}] * 2000}))
    tracemalloc.start()
    try:
        assert sum(1 for _ in json_members(path, lambda item: True)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
