"""Today's code offers all that each release did."""

import json
from pathlib import Path

from tests.released.surface import Surface, describe

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


async def test_all_that_was_released_is_still_offered(tmp_path):
    assert RELEASES
    today = await describe(tmp_path)
    for release in RELEASES:
        assert today.lacks(json.loads(release.read_text())) == {}, release.stem


def test_a_field_may_be_added_but_not_removed_or_retyped():
    released, today = Surface(), Surface()
    released.add_fields("report", {"calls": 1, "cost": None, "model": "m", "rows": [{"tag": "a", "turn": 1}]})
    today.add_fields("report", {"calls": "1", "cost": 0.5, "model": "m", "rows": [{"turn": 2}], "title": ""})
    lacking = today.lacks(json.loads(released.as_json()))
    assert lacking == {"report": ["calls:number"], "report .rows": ["tag:text"]}
