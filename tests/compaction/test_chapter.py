"""What a checkpoint says of the turns that it folds."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.history.message import Message, Role, ToolCall
from proxy.history.tokens import estimate_tokens
from tests.support.folding import at_limit
from tests.support.histories import prose
from tests.support.turns import Run, module, numbered

CODE = module("tax", 30)
OLD = "    total = order.amount * rate_of('tax', 7)"
NEW = "    total = round(order.amount * rate_of('tax', 7), 2)"


@pytest.mark.parametrize("room_tokens", [600, 2000, 30_000])
def test_every_folded_turn_is_in_the_outline_in_order(room_tokens):
    run = Run().busy(20).say("Shall I go on?", "Yes.").busy(40)
    spans = re.findall(r"^\[turns? (\d+)(?:-(\d+))?\] ", run.checkpoint(room_tokens), re.MULTILINE)
    covered = [number for first, last in spans for number in range(int(first), int(last or first) + 1)]
    assert [number for number in dict.fromkeys(covered) if number != 41] == [*range(1, 41), *range(42, 122)]


def test_the_latest_answers_are_whole_before_any_excerpt():
    options = "\n".join(f"{n}. The option that is called number {n} in this list" for n in range(1, 9))
    assert options in Run().say(options, "I would like to look at 2.").busy(30).checkpoint(1500)


def test_a_reports_conclusion_stays():
    report = f"I looked at everything.\n{module('finding', 80)}\nConclusion: the leak is in the pool."
    assert "the leak is in the pool." in Run().call("Task", report, prompt="Find it.").busy(30).checkpoint(
        3000
    )


def test_a_steps_line_says_what_came_of_it_and_bookkeeping_is_merged():
    output = f"Exit code: 0\nWall time: 1 seconds\nOutput:\n{'a' * 200}\nb\n=== 12 passed ==="
    run = Run().call("bash", output, command="pytest")
    run.call("grep", "\n".join(f"src/tax.py:{n}: the rate of the order" for n in range(9)), pattern="rate")
    for number in range(3):
        run.call("TodoWrite", todos=[{"content": f"Step {number}", "status": "pending"}])
    text = run.call("edit", path="tax.py", old_string=OLD, new_string=NEW).checkpoint()
    assert re.findall(r"(?m)^\[turns? [\d-]+\] .*", text) == [
        "[turn 1] bash pytest → 3 lines, ending === 12 passed ===",
        "[turn 2] grep rate → 9 lines, naming tax.py",
        "[turns 3-5] updated the to-do list",
        f"[turn 6] edit tax.py → added `{NEW.strip()}`",
    ]


def test_repeats_are_merged_and_cancelled_calls_left_out():
    run = Run()
    for _ in range(3):
        run.call("bash", "boom", failed=True, command="make test")
    run.call("bash", "Cancelled by user", command="deploy_everything").call(
        "bash", "fine", command="make test"
    )
    text = run.checkpoint()
    assert "[turns 1-3] bash make test → FAILED: boom\n[turn 4] a call was interrupted\n" in text
    assert "deploy_everything" not in text


def test_every_open_todo_is_there_in_order_with_its_id():
    todos = [
        {
            "id": str(n),
            "content": f"Port module {n} to the new client",
            "status": "pending" if n > 9 else "completed",
        }
        for n in range(1, 17)
    ]
    text = Run().call("TodoWrite", todos=todos).busy(60).checkpoint(1500)
    assert re.findall(r"\[ \] #(\d+) Port module \1 ", text) == [str(n) for n in range(10, 17)]


def test_every_changed_file_is_named_and_their_folder_once():
    folder, run = "/home/someone/projects/shop/.worktrees/a-long-branch-name/src/", Run()
    for number in range(24):
        run.call("write", path=f"{folder}part_{number}.py", content="x = 1")
    changed = run.busy(60).checkpoint(2500).partition("## Files changed")[2]
    assert changed.count(folder) == 1
    assert all(f"- part_{number}.py (turn {number + 1})" in changed for number in range(24))


def test_the_folder_and_the_branch_outlast_400_steps():
    run = Run().call("bash", command="git worktree add -b fix-tax /r/wt/tax && cd /r/wt/tax").busy(200)
    assert "Folder: /r/wt/tax (turn 1)\nBranch: fix-tax (turn 1)" in run.checkpoint(2000)


def test_a_document_that_the_request_names_stays():
    rules = "\n".join(f"{n}. Amounts of kind {n} are rounded to {n % 4} places." for n in range(40))
    run = Run("Implement all of docs/rounding.md").call("bash", rules, command="cat docs/rounding.md")
    assert rules in run.busy(65).checkpoint(3000)


def test_a_query_outranks_its_rows():
    query = f"SELECT {', '.join(f'o.column_{n}' for n in range(15))} FROM orders o WHERE o.region = 'north'"
    run = Run().call("run_sql", prose(600), query=query)
    for number in range(30):
        run.call("run_sql", prose(600, number), query=f"SELECT * FROM t{number}")
    assert query in run.say("Done.", "Do the first one again.").checkpoint(3000)


def test_process_ids_in_build_logs_are_listed_nowhere():
    run = Run()
    for build in range(30):
        run.call(
            "bash", "".join(f"[pid {71000 + 50 * build + n}] cc part.c\n" for n in range(50)), command="make"
        )
    assert "[pid 710" not in run.checkpoint(3000)


PATCH = (
    f"*** Begin Patch\n*** Update File: tax.py\n@@\n def tax_step_7(order):\n-{OLD}\n+{NEW}\n*** End Patch"
)


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run.call("edit", path="/app/tax.py", old_string=OLD.strip(), new_string=NEW.strip()),
        lambda run: run.call("apply_patch", input=PATCH),
        lambda run: run.call("write", path="tax.py", content=CODE.replace(OLD, NEW)),
        lambda run: run.call(
            "bash", numbered(CODE.replace(OLD, NEW), 20, 40), command="nl tax.py | sed -n 20,40p"
        ),
    ],
    ids=["edit", "patch", "write", "changed unseen and viewed again"],
)
def test_a_file_is_shown_once_as_it_is_now(change):
    run = Run().call("read", numbered(CODE) + "\n\n(End of file, says the tool)", path="/app/tax.py")
    text = change(run).checkpoint(8000)
    assert CODE.replace(OLD, NEW).strip() in text
    assert text.count("def tax_step_7(") == 1
    assert OLD not in text
    assert "says the tool" not in text


def test_a_line_that_a_kept_turn_replaced_is_not_shown_as_the_files():
    run = Run().call("read", CODE, path="tax.py").call("edit", path="tax.py", old_string=OLD, new_string=NEW)
    text = at_limit(run.call("bash", command="ls").body(), 8000, api="messages", keep_turns=1).text
    shown = text.partition("=== tax.py")[2].partition("</record")[0]
    assert f"def tax_step_7(order):\n{NEW}\n    return total" in shown
    assert OLD not in shown


@pytest.mark.parametrize(
    ("command", "first", "last"),
    [
        ("git checkout tax.py", CODE, CODE),
        ("git pull", "DEBUG = True\nPORT = 80", "DEBUG = False\nPORT = 80"),
    ],
)
def test_a_file_that_is_read_again_whole_is_as_last_read(command, first, last):
    run = Run().call("read", first, path="tax.py")
    run.call("edit", path="tax.py", old_string=first.split("\n")[1], new_string="raise Unfinished(order)")
    text = run.call("bash", command=command).call("read", last, path="tax.py").checkpoint()
    assert text.partition("=== tax.py")[2].partition("\n")[2].partition("</record")[0].strip() == last.strip()


def test_an_edit_of_every_occurrence_changes_them_all():
    run = Run().call("read", CODE, path="tax.py")
    run.call("edit", path="tax.py", old_string="rate_of", new_string="tariff_of", replace_all=True)
    assert CODE.replace("rate_of", "tariff_of").strip() in run.checkpoint()


@pytest.mark.parametrize(
    ("read", "command", "written"),
    [
        ("/r/api/settings.py", "cd /r/worker && cat > settings.py", "/r/worker/settings.py"),
        ("/r/providers/types.ts", "cat > import/types.ts", "import/types.ts"),
    ],
)
def test_files_of_one_name_in_two_folders_are_two_files(read, command, written):
    run = Run().call("read", module("api", 2), path=read)
    text = run.call("bash", "", command=f"{command} <<'E'\n{module('worker', 2)}E").checkpoint()
    for path, name in (read, "api"), (written, "worker"):
        assert text.partition(f"=== {path}")[2].partition("\n")[2].startswith(module(name, 2).strip())


def test_what_a_kept_turn_shows_is_not_repeated():
    run = Run().call("read", CODE, path="tax.py").call("read", module("fee", 3), path="fee.py")
    run.call("read", numbered(CODE), path="tax.py").call("bash", command="ls")
    text = at_limit(run.body(), 8000, api="messages", keep_turns=1).text
    assert text.count("def fee_step_1(") == text.count("def tax_step_1(") == 1


@pytest.mark.parametrize("room_tokens", [1000, 5000, 30_000])
def test_the_room_under_a_limit_is_used_and_leaves_some_to_grow(room_tokens):
    assert 0.4 * room_tokens < estimate_tokens(Run().busy(120).checkpoint(room_tokens)) <= 0.8 * room_tokens


def test_a_huge_history_keeps_its_latest_edit():
    run = Run()
    for n in range(60):
        run.call("bash", f"line {n} of a very long log\n" * 4000, command=f"dump {n}")
    assert OLD in run.call("write", path="tax.py", content=CODE).checkpoint()


def test_lines_that_were_never_neighbours_have_a_gap_between_them():
    view = numbered(CODE, 1, 3) + "\n" + numbered(CODE, 41, 43)
    run = Run().call("bash", view, command="nl tax.py | sed -n '1,3p;41,43p'")
    run.call("read", numbered(CODE, 81, 83), path="tax.py", offset=81, limit=3)
    lines = CODE.split("\n")
    assert "\n".join([*lines[:3], "[…]", *lines[40:43], "[…]", *lines[80:83]]) in run.checkpoint()


def test_the_region_being_edited_beats_what_was_only_read():
    run = Run().call("read", CODE, path="tax.py").call("edit", path="tax.py", old_string=OLD, new_string=NEW)
    text = run.busy(10).say("Now back to tax.py.", "Yes.").checkpoint(2500)
    assert f"def tax_step_7(order):\n{NEW}" in text


def test_a_definition_is_kept_whole_or_not_at_all():
    shown = Run().call("read", module("tax", 300), path="tax.py").checkpoint(1500).partition("=== tax.py")[2]
    assert 5 < shown.count("def ") == shown.count("total = order") == shown.count("return total") < 300


def test_another_process_writes_the_same_bytes():
    script = "from tests.support.turns import Run; print(ascii(Run().busy(30).checkpoint(3000)))"
    root = Path(__file__).parents[2]
    for seed in "1", "2":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        written = subprocess.check_output(
            [sys.executable, "-c", script], cwd=root, env=environment, text=True
        )
        assert written.strip() == ascii(Run().busy(30).checkpoint(3000))


PIECES = [
    "\n",
    "\r\n",
    " ",
    "```",
    "[…]",
    "## Steps",
    "=== a, turn 1",
    "  12\t",
    "13: ",
    "\ud800",
    "中文",
    "²",
]
PIECES += [
    "<a_b>",
    "</a_b>",
    "*** Begin Patch\n*** Update File: a.py\n",
    "@@",
    "+",
    "-",
    "{",
    "<<E",
    "cat a.py",
]
texts = st.lists(st.sampled_from([*PIECES, OLD, NEW, "a1b2c3d4"]) | st.text(max_size=5), max_size=14).map(
    "".join
)
keys = st.sampled_from(["path", "command", "content", "old_string", "new_string", "input", "todos", "edits"])
values = texts | st.just("a.py") | st.lists(texts | st.none(), max_size=3) | st.integers()
tools = st.sampled_from(["read", "edit", "bash", "TaskUpdate", "", None])
steps = st.tuples(tools, texts, texts, st.dictionaries(keys, values, max_size=3))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(steps, min_size=1, max_size=6), st.integers(600, 1500))
def test_any_history_gives_a_checkpoint_within_its_limit(history, room_tokens):
    run = Run().busy(1)
    for tool, said, output, arguments in history:
        run.observe(said, output) if tool is None else run.call(tool, output, prose=said, **arguments)
    assert estimate_tokens(run.checkpoint(room_tokens)) <= room_tokens


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 59), st.integers(1, 25)), min_size=1, max_size=12))
def test_every_stretch_of_an_excerpt_is_in_the_file_as_it_is_now(moves):
    lines = [f"setting_number_{n} = load({n})" for n in range(60)]
    run = Run()
    for edits, first, length in moves:
        first %= len(lines)
        if edits:
            old = lines[first : first + length % 4 + 1]
            new = [f"edited_in_turn_{len(run.turns)} = load({n})" for n in range(length % 3 + 1)]
            lines[first : first + len(old)] = new
            run.call("edit", path="a.py", old_string="\n".join(old), new_string="\n".join(new))
        else:
            run.call("read", "\n".join(lines[first : first + length]), path="a.py")
    stretches = (
        run.checkpoint(8000).partition("=== a.py")[2].partition("\n")[2].partition("</record")[0].split("[…]")
    )
    assert [s for s in stretches if s.strip() not in "\n".join(lines)] == []


def test_a_run_of_steps_names_programs_without_their_options():
    run = Run()
    for command in ("pnpm -s test", 'grep -n "from x" a.py', "npm run check", "python3 repro.py"):
        run.call("bash", "ok", command=command)
    assert "ran pnpm test, grep, npm run check, python3 repro.py" in run.busy(40).checkpoint(2000)


@pytest.mark.parametrize(
    ("result", "wrapper"),
    [
        (
            "<path>/a/tax.py</path>\n<type>file</type>\n<content>\n{}\n"
            "\n(End of file - total 9 lines)\n</content>",
            "<",
        ),
        (
            "\nIMPORTANT: The file content has been truncated.\n"
            "Status: Showing lines 1-9 of 212 total lines.\n"
            "\n--- FILE CONTENT (truncated) ---\n{}",
            "truncated",
        ),
        ("Output: {}\nProcess Group PGID: 61430", "61430"),
    ],
)
def test_what_an_agent_puts_around_a_file_is_not_shown_as_part_of_it(result, wrapper):
    text = Run().call("read_file", result.format(module("tax", 2)), path="tax.py").checkpoint(3000)
    assert module("tax", 2).strip() in text
    assert wrapper not in text.partition("=== tax.py")[2].partition("</record")[0]


@pytest.mark.parametrize(
    "refusal",
    [
        "Please always provide EXACTLY ONE action in triple backticks, found 2 actions.\n\nFormat it so.",
        "The user doesn't want to proceed with this tool use. The tool use was rejected.",
    ],
)
def test_a_command_that_was_turned_down_has_written_and_shown_nothing(refusal):
    run = Run().call("bash", refusal, command=f"cat <<'EOF' > fix.py\n{CODE}\nEOF")
    text = run.call("bash", refusal, command="cat tax.py").checkpoint(3000)
    assert "Files changed" not in text
    assert "=== tax.py" not in text


def test_a_result_that_comes_as_the_users_text_is_output():
    call = ToolCall("c1", "read_file", '{"path": "tax.py"}')
    result = Message(Role.USER, ("[read_file for 'tax.py'] Result:", CODE))
    text = Run().add(Message(Role.ASSISTANT, calls=(call,)), result).checkpoint()
    assert "[The user" not in text and OLD in text.partition("=== tax.py")[2]
