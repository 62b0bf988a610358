"""The reader of JSON files."""

import gzip
import json
import random
import tracemalloc

import pytest

from proxy.replay.logs import files
from proxy.replay.logs.reader import Flaw

RECORDS = [
    {
        "n": 10**n,
        "text": f'\n{{"n": "x"}} é😀\u2028\\ ]}} {n}',
        "inner": [{"a": [None, True, 1.5e-7]}, {"b": {}}],
    }
    for n in range(8)
]


def lines(records, indent=None, end="\n"):
    return "".join(json.dumps(record, indent=indent, ensure_ascii=False) + end for record in records)


@pytest.fixture
def read(tmp_path):
    def saved_and_read(content):
        (path := tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        found = list(files.json_records(path))
        flaws = [item for item in found if isinstance(item, Flaw)]
        return [item[1] for item in found if item not in flaws], flaws

    return saved_and_read


@pytest.mark.parametrize("pack", [bytes, gzip.compress, files.zstd.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_records_are_the_same_however_they_are_saved(read, pack, encoding):
    layouts = [lines(RECORDS, indent, end) for indent in (None, 0, 2, "\t") for end in ("\n", ",\n", "")]
    layouts += [lines([RECORDS], indent) for indent in (None, 0, 2)]
    for text in layouts:
        for line_end in ("\n", "\r\n", "\r", "\n\n"):
            assert read(pack(text.replace("\n", line_end).encode(encoding))) == (RECORDS, [])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_cut_anywhere_keeps_its_whole_records_and_says_so(read, indent):
    data = lines(RECORDS[:2], indent).encode()
    for length in range(1, len(data)):
        whole = [record for record in RECORDS if lines([record], indent, "").encode() in data[:length]]
        records, flaws = read(data[:length])
        assert records == whole
        assert bool(flaws) == (data[:length].strip() != lines(whole, indent).encode().strip())


@pytest.mark.parametrize("indent", [None, 2])
def test_damage_loses_only_the_records_that_it_touches(read, indent):
    texts, chance = [lines([record], indent) for record in RECORDS], random.Random(1)
    for _ in range(300):
        at = chance.randrange(len(texts))
        cut = texts[at][: chance.randrange(1, len(texts[at]) - 1)] + "\n"
        records, flaws = read("".join([*texts[:at], cut, *texts[at + 1 :]]))
        assert records == RECORDS[:at] + RECORDS[at + 1 :] and flaws


def test_each_flaw_names_its_line_and_cause(read, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_VALUE_CHARS", 5000)
    data = (
        b'{"a": 1}\n{"a": "\xe9"}\n{"a": 2\n{"a": 3}\n7\n{"a":\n'
        + b"[" * 2000
        + b'}\n{"a": "'
        + b"x" * 5000
        + b'"}'
    )
    records, flaws = read(data)
    assert len(records) == 3
    assert [(flaw.where, flaw.problem) for flaw in flaws] == [
        ("line 2", "text that is not UTF-8"),
        ("line 3", "text that is not JSON, or is cut off"),
        ("line 5", "a value that is no JSON object"),
        ("line 6", "JSON that is nested too deeply"),
        ("line 8", "a record of over 256 MB"),
    ]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_of_records_is_never_held_whole(tmp_path, indent):
    (path := tmp_path / "log").write_text('{"damaged\n' + lines([{"text": "x" * 10_000}] * 2000, indent))
    tracemalloc.start()
    try:
        assert sum(1 for _ in files.json_records(path)) == 2001
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
