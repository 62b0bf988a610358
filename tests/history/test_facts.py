import json

import pytest

from proxy.history.facts import StepFact, Todo, TodoState, facts_of
from tests.support.turns import Run

PATCH = (
    "*** Begin Patch\n*** Update File: a.py\n@@\n-x = 1\n+x = 2\n*** Add File: b.py\n+y = 3\n*** End Patch"
)
DIFF = "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n"


@pytest.mark.parametrize(
    ("tool", "arguments", "read", "changed"),
    [
        ("Read", {"file_path": "/p/a.py"}, ["/p/a.py"], []),
        ("read", {"filePath": "说明.md"}, ["说明.md"], []),
        ("Edit", {"file_path": "a.py", "old_string": "x", "new_string": "y"}, [], ["a.py"]),
        ("MultiEdit", {"file_path": "a.py", "edits": [{"old_string": "x", "new_string": "y"}]}, [], ["a.py"]),
        ("write_to_file", {"path": "a.py", "content": "x"}, [], ["a.py"]),
        ("str_replace_editor", {"command": "view", "path": "a.py"}, ["a.py"], []),
        ("str_replace_editor", {"command": "create", "path": "a.py", "file_text": "x"}, [], ["a.py"]),
        ("apply_patch", {"input": PATCH}, [], ["a.py", "b.py"]),
        ("apply_patch", {"patch": DIFF}, [], ["a.py"]),
        ("shell", {"command": ["apply_patch", PATCH]}, [], ["a.py", "b.py"]),
        ("shell", {"command": ["bash", "-lc", "nl -ba a.py | sed -n '1,9p'"]}, ["a.py"], []),
        ("bash", {"command": "cat > a.py <<'EOF'\nif x > y: pass\nEOF\npython a.py"}, [], ["a.py"]),
        ("bash", {"command": "sed -i 's/a>b/c/' a.py"}, [], ["a.py"]),
        ("bash", {"command": "grep 'a > b' a.py 2>&1 >/dev/null"}, [], []),
        ("bash", {"command": 'python -c "\nif a > b: print(1)\n"'}, [], []),
        ("bash", {"command": "grep -rn '*** Begin Patch' ."}, [], []),
        ("Grep", {"pattern": "x", "path": "src"}, [], []),
    ],
)
def test_files_read_and_changed(tool, arguments, read, changed):
    facts = facts_of(Run().call(tool, **arguments).turns)
    assert (facts.files_read, facts.files_changed) == (read, changed)


@pytest.mark.parametrize(
    ("output", "failed", "outcome"),
    [
        ("Exit code: 2\nWall time: 1 s\nOutput:\nmake: no such target", True, "exit 2, make: no such target"),
        (json.dumps({"output": "boom", "metadata": {"exit_code": 1}}), True, "exit 1, boom"),
        ("Traceback (most recent call last):\n  raise KeyError(k)\nKeyError: 'a'", True, "KeyError: 'a'"),
        ("a\nb\nFAILED tests/test_a.py::test_b\n1 failed", True, "FAILED tests/test_a.py::test_b"),
        ("=== FAILURES ===\nE   assert 1 == 2\nFAILED t.py::test_b", True, "E assert 1 == 2"),
        ("built\n\nCommand exited with code 3", True, "exit 3, built"),
        ("错误：找不到文件", True, "错误：找不到文件"),
        ("<returncode>1</returncode>\n<output>\n</output>", False, "exit 1, no output"),
        ("Exit code: 0\nOutput:\nerror_handling.py", False, "error_handling.py"),
        ("error.log", False, "error.log"),
        ("0 failed, 12 passed", False, "0 failed, 12 passed"),
        ("a\nb\n12 passed", False, "3 lines, ending 12 passed"),
    ],
)
def test_outcomes(output, failed, outcome):
    (step,) = facts_of(Run().call("bash", output, command="cd /app && make test").turns).steps
    assert step == StepFact(1, "bash", "make test", outcome, failed)


def test_a_file_that_talks_of_errors_was_still_read():
    run = Run().call("read_file", "Error handling\n==============\nexit code: 3\nFAILED", path="a.rst")
    assert facts_of(run.turns).files_read == ["a.rst"]


def test_a_refused_edit_changes_nothing():
    refusal = "<tool_use_error>String to replace not found.</tool_use_error>"
    facts = facts_of(Run().call("Edit", refusal, file_path="a.py", old_string="x", new_string="y").turns)
    assert facts.files_changed == []
    assert [step.outcome for step in facts.errors] == ["String to replace not found."]


@pytest.mark.parametrize(
    ("prose", "tool"),
    [
        ("THOUGHT: it was\n```python\nx = 1\n```\nso:\n```bash\ncat a.py\n```", "bash"),
        ("<thinking>look</thinking>\n<read_file>\n<path>a.py</path>\n</read_file>", "read_file"),
        ("<function=view>\n<parameter=path>a.py</parameter>\n</function>", "view"),
        ('<tool_call>\n{"name": "open", "arguments": {"path": "a.py"}}\n</tool_call>', "open"),
    ],
)
def test_commands_in_text(prose, tool):
    facts = facts_of(Run().observe(prose, "<output>\nx = 1\n</output>").turns)
    assert ([step.tool for step in facts.steps], facts.files_read) == ([tool], ["a.py"])


def test_an_error_stands_until_its_retry_succeeds():
    run = Run().call("bash", "boom", failed=True, command="pytest tests/a.py -x")
    run.call("bash", "bang", failed=True, command="make lint").call("bash", "a.py", command="ls")
    assert [step.outcome for step in facts_of(run.turns).errors] == ["boom", "bang"]
    facts = facts_of(run.call("bash", "2 passed", command="pytest tests/a.py -q").turns)
    assert [step.outcome for step in facts.errors] == ["bang"]
    assert facts.last_success.outcome == "2 passed"


def test_the_latest_list_of_todos_wins_and_is_no_success():
    run = Run().call("bash", command="ls").call("TodoWrite", todos=[{"content": "Old", "status": "pending"}])
    run.call(
        "update_plan", plan=[{"step": "A", "status": "completed"}, {"step": "B", "status": "in_progress"}]
    )
    facts = facts_of(run.turns)
    assert facts.todos == [Todo("A", TodoState.DONE), Todo("B", TodoState.IN_PROGRESS)]
    assert facts.last_success.argument == "ls"


def test_todos_kept_one_call_at_a_time():
    run = Run()
    for number, subject in (7, "A"), (8, "B"), (9, "C"):
        run.call("TaskCreate", f"Task #{number} created", subject=subject)
    run.call("TaskUpdate", taskId="8", status="completed").call("TaskUpdate", taskId="9", status="deleted")
    assert facts_of(run.turns).todos == [Todo("A", TodoState.PENDING, "7"), Todo("B", TodoState.DONE, "8")]
