"""Today's code offers all that each release did."""

import json
from pathlib import Path

from tests.released.surface import Surface, describe

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
CHANGED_DEFAULTS = [
    "budget_unpriced",
    "saving_floor_tokens",
    "saving_patience",
    "recall_passages",
    "recall_min_score",
]


async def test_all_that_was_released_is_still_offered(tmp_path):
    assert RELEASES
    today = await describe(tmp_path)
    for release in RELEASES:
        offered = json.loads(release.read_text())
        for entry in offered if release.stem in ("0.1.0", "0.2.0") else ():
            entry["facts"] = [fact for fact in entry["facts"] if fact.split(" = ")[0] not in CHANGED_DEFAULTS]
        assert today.lacks(offered) == {}, release.stem


def test_the_changelog_names_each_default_that_has_changed():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert [name for name in CHANGED_DEFAULTS if f"`{name}" not in changelog] == []


def test_a_field_may_be_added_but_not_removed_or_retyped():
    released, today = Surface(), Surface()
    released.add_fields("report", {"calls": 1, "cost": None, "model": "m", "rows": [{"tag": "a", "turn": 1}]})
    today.add_fields("report", {"calls": "1", "cost": 0.5, "model": "m", "rows": [{"turn": 2}], "title": ""})
    lacking = today.lacks(json.loads(released.as_json()))
    assert lacking == {"report": ["calls:number"], "report .rows": ["tag:text"]}
