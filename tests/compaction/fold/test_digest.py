import os
import random
import re
import string
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.activity import facts_of
from tests.support.turns import Run, count, module, numbered

CODE = module("tax", 30)
OLD = "    total = order.amount * rate_of('tax', 7)"
NEW = "    total = round(order.amount * rate_of('tax', 7), 2)"


def random_ids(seed):
    draw = random.Random(seed)
    digits = f"{draw.getrandbits(128):032x}"
    return [
        f"{draw.getrandbits(48):012x}",
        "-".join([digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]]),
        f"ORD-{draw.randrange(1000, 9999)}",
        "cus_" + "".join(draw.choices(string.ascii_letters + string.digits, k=14)),
        str(draw.randrange(10**8, 10**9)),
        "".join(draw.choices(string.ascii_uppercase + string.digits, k=8)),
    ]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("where", ["result", "user"])
def test_early_ids_outlast_a_long_run_in_a_small_digest(where, seed):
    ids = random_ids(seed)
    text = "Created " + ", ".join(ids) + "."
    run = Run().call("create", text) if where == "result" else Run().say("Which?", text)
    digest = run.busy(25).digest(300, kept=4)
    assert [name for name in ids if name not in digest] == []


@pytest.mark.parametrize("budget_tokens", [200, 800, 5000])
def test_ids_survive_five_digests_while_the_client_clears_results(budget_tokens):
    ids = random_ids(0)
    run = (
        Run()
        .call("create", "Created:\n" + "\n".join(ids))
        .call("bash", "disk full", failed=True, command="dd")
    )
    digest = run.busy(5).write_digest(budget_tokens)
    for _ in range(5):
        cleared_before = len(run.turns)
        digest = run.busy(20).cleared(cleared_before).write_digest(budget_tokens, earlier=digest)
        assert [name for name in ids if name not in digest.text] == []


def test_a_cleared_result_keeps_its_outcome_and_its_lines():
    run = Run().call("read_file", CODE, path="tax.py").call("bash", "disk full", failed=True, command="dd")
    earlier = run.write_digest()
    run.call("edit", path="tax.py", old_string=OLD, new_string=NEW)
    digest = run.cleared(3).digest(earlier=earlier)
    assert "bash dd → FAILED: disk full" in digest
    assert CODE.replace(OLD, NEW).strip() in digest


def test_the_items_hold_the_facts_whatever_found_room():
    run = Run().call("write", path="a b.py", content="x = 1").call("todo", todos="- [x] Done\n- [ ] Open")
    run.call("bash", "a → b", failed=True, command="make all").busy(30)
    assert run.write_digest(600).items.facts == facts_of(run.turns)


@pytest.mark.parametrize("budget_tokens", [60, 300, 2000, 30_000])
def test_every_folded_turn_is_in_the_outline_in_order(budget_tokens):
    run = Run().busy(20).say("Shall I go on?", "Yes.").busy(40)
    spans = re.findall(r"^\[turns? (\d+)(?:-(\d+))?\]", run.digest(budget_tokens), re.MULTILINE)
    covered = [number for first, last in spans for number in range(int(first), int(last or first) + 1)]
    assert list(dict.fromkeys(covered)) == list(range(1, 122))


def test_the_latest_answers_are_whole_before_any_excerpt():
    options = "\n".join(f"{n}. The option that is called number {n} in this list" for n in range(1, 9))
    assert options in Run().say(options, "I would like to look at 2.").busy(30).digest(400)


def test_a_reports_conclusion_stays():
    report = f"I looked at everything.\n{module('finding', 80)}\nConclusion: the leak is in the pool."
    assert "the leak is in the pool." in Run().call("Task", report, prompt="Find it.").busy(30).digest(1500)


def test_a_steps_line_says_what_came_of_it_and_bookkeeping_is_merged():
    run = Run().call(
        "bash", "Exit code: 0\nWall time: 1 seconds\nOutput:\na\nb\n=== 12 passed ===", command="pytest"
    )
    run.call("grep", "\n".join(f"src/tax.py:{n}: the rate of the order" for n in range(9)), pattern="rate")
    for number in range(3):
        run.call("TodoWrite", todos=[{"content": f"Step {number}", "status": "pending"}])
    assert run.call("edit", path="tax.py", old_string=OLD, new_string=NEW).digest().split("\n")[:4] == [
        "[turn 1] bash pytest → 3 lines, ending === 12 passed ===",
        "[turn 2] grep rate → 9 lines, naming tax.py",
        "[turns 3-5] updated the to-do list",
        f"[turn 6] edit tax.py → added `{NEW.strip()}`",
    ]


@pytest.mark.parametrize(
    ("task", "fact"),
    [
        (
            "Read the notes, and tell me who the lighthouse keeper is.",
            "Old Ansgar has been its keeper for years.",
        ),
        ("读完这些笔记，告诉我灯塔的看守人是谁。", "灯塔的看守人叫安斯加。"),
    ],
)
def test_a_small_digest_has_the_sentence_that_the_task_asks_for(task, fact):
    run = Run(task)
    for number in range(8):
        sentences = [f"The tide stood at mark {number}{n} and the boats stayed in." for n in range(20)]
        sentences[11] = fact if number == 1 else sentences[11]
        run.call("read_file", " ".join(sentences), path=f"note{number}.txt")
    assert fact in run.digest(300)


@pytest.mark.parametrize("heading", ["## {} server", "{} server\n============="])
def test_a_sentence_is_ranked_and_shown_with_the_heading_that_names_its_subject(heading):
    run = Run("Find the backup hour of the Zurich server, and who is on call for the Madrid server.")
    for number, city in enumerate(["Lisbon", "Zurich", "Dublin", "Prague", "Vienna", "Warsaw"]):
        sentences = [f"Disk {number}{n} was swapped without any trouble." for n in range(12)]
        sentences[3] = f"Its backup starts at {number + 1}:15 every night."
        sentences[8] = f"Team {number} is on call for it, at any hour."
        run.call("read_file", f"{heading.format(city)}\n\n{' '.join(sentences)}", path=f"host{number}.md")
    assert '"Zurich server": Its backup starts at 2:15 every night.' in run.digest(250)


@pytest.mark.parametrize(
    ("functions", "words"), [(3, "Round the totals in src/tax.py."), (30, "Round the total in {name}.")]
)
def test_what_the_user_has_just_named_is_kept_before_a_file_that_was_named_more_often(functions, words):
    code, run = module("tax", functions), Run("Read src/cart.py and whatever src/cart.py uses.")
    run.call("write_file", prose="First src/cart.py.", path="src/cart.py", content=module("cart", 30))
    run.call("read_file", code, prose="src/cart.py needs this.", path="src/tax.py")
    name = re.findall(r"def (\w+)", code)[2]
    run.say("I am done with src/cart.py.", words.format(name=name))
    assert f"def {name}(" in run.digest(450, kept=1)


def test_an_id_stands_beside_the_words_that_introduced_it():
    run = Run().call("book", 'seats\nmeals\n{"booking": "QX7K2P"}').busy(25)
    assert '- turn 1: {"booking": "QX7K2P' in run.digest(2000)


def test_what_was_typed_is_listed_as_a_last_resort_but_not_what_was_only_read():
    run = Run().call(
        "bash", "a\nrequestHandler\n" * 300, command=f"helm lint {'-q ' * 60}deploy/charts/billing"
    )
    listed = run.busy(4).digest(2000).partition("## Other names")[2].partition("\n\n")[0]
    assert "deploy/charts/billing" in listed
    assert "requestHandler" not in listed and "_step_" not in listed


def test_repeats_are_merged_and_cancelled_calls_left_out():
    run = Run()
    for _ in range(3):
        run.call("bash", "boom", failed=True, command="make test")
    run.call("bash", "Cancelled by user", command="deploy_everything").call(
        "bash", "fine", command="make test"
    )
    digest = run.digest()
    assert "[turns 1-3] bash make test → FAILED: boom\n[turn 4] a call was interrupted\n" in digest
    assert "deploy_everything" not in digest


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
    digest = change(run).digest(8000)
    assert CODE.replace(OLD, NEW).strip() in digest
    assert digest.count("def tax_step_7(") == 1
    assert OLD not in digest
    assert "says the tool" not in digest


def test_a_line_that_a_kept_turn_replaced_is_not_quoted_from_anywhere():
    run = Run().call("read", CODE, path="tax.py").call("bash", CODE, command="git show")
    run.call("edit", path="tax.py", old_string=OLD, new_string=NEW)
    digest = run.digest(kept=1, visible=NEW)
    assert f"def tax_step_7(order):\n{NEW}\n    return total" in digest
    assert OLD not in digest


def test_lines_that_were_never_neighbours_have_a_gap_between_them():
    view = numbered(CODE, 1, 3) + "\n" + numbered(CODE, 41, 43)
    run = Run().call("bash", view, command="nl tax.py | sed -n '1,3p;41,43p'")
    run.call("read", numbered(CODE, 81, 83), path="tax.py")
    lines = CODE.split("\n")
    assert "\n".join([*lines[:3], "[…]", *lines[40:43], "[…]", *lines[80:83]]) in run.digest()


def test_the_region_being_edited_beats_what_was_only_read():
    run = Run().call("read", CODE, path="tax.py").call("edit", path="tax.py", old_string=OLD, new_string=NEW)
    digest = run.busy(10).say("Now back to tax.py.", "Yes.").digest(2500, kept=1)
    assert f"def tax_step_7(order):\n{NEW}" in digest


def test_nothing_visible_is_repeated():
    run = Run().call("read", CODE, path="tax.py").call("read", module("fee", 3), path="fee.py")
    digest = run.digest(visible=numbered(CODE))
    assert "fee_step_1" in digest
    assert "tax_step" not in digest


def test_a_definition_is_kept_whole_or_not_at_all():
    shown = Run().call("read", module("tax", 300), path="tax.py").digest(1500).partition("=== tax.py")[2]
    assert 5 < shown.count("def ") == shown.count("total = order") == shown.count("return total") < 300


@pytest.mark.parametrize("budget_tokens", [100, 300, 1000, 5000, 30_000])
def test_a_budget_is_used_and_kept(budget_tokens):
    assert budget_tokens * 0.9 - 30 < count(Run().busy(120).digest(budget_tokens, kept=4)) <= budget_tokens


def test_a_huge_history_keeps_its_early_ids_and_latest_edit():
    ids = random_ids(1)
    run = Run().call("create", " ".join(ids))
    for n in range(60):
        run.call("bash", f"line {n} of a very long log\n" * 4000, command=f"dump {n}")
    digest = run.call("write", path="tax.py", content=CODE).digest(8000)
    assert all(name in digest for name in ids)
    assert OLD in digest


def test_another_process_writes_the_same_bytes():
    script = "from tests.support.turns import Run; print(ascii(Run().busy(30).digest(3000, kept=2)))"
    root = Path(__file__).parents[3]
    for seed in "1", "2":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        written = subprocess.check_output(
            [sys.executable, "-c", script], cwd=root, env=environment, text=True
        )
        assert written.strip() == ascii(Run().busy(30).digest(3000, kept=2))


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
@given(st.lists(steps, max_size=6), texts, st.integers(0, 1500))
def test_any_history_gives_a_digest_within_its_budget(history, visible, budget_tokens):
    run = Run()
    for tool, prose, output, arguments in history:
        run.observe(prose, output) if tool is None else run.call(tool, output, prose=prose, **arguments)
    digest = run.write_digest(budget_tokens, visible=visible)
    assert count(digest.text) <= budget_tokens
    assert all(0 < step.turn <= len(history) for step in digest.items.facts.steps)
    assert count(run.cleared(4).digest(budget_tokens, earlier=digest)) <= budget_tokens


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
    stretches = run.digest(8000).partition("=== a.py")[2].partition("\n")[2].split("[…]")
    assert [s for s in stretches if s.strip() not in "\n".join(lines)] == []


def test_a_number_in_a_calls_arguments_is_not_listed_as_a_name():
    run = Run().call("bash", "ok", command="make", timeout=120000, description="For release_candidate")
    digest = run.digest(3000, kept=0)
    assert "release_candidate" in digest
    assert "120000" not in digest


def test_files_that_were_read_name_their_long_folder_once():
    folder, run = "/home/someone/projects/shop/src/", Run()
    for name in ("cart.py", "tax/rates.py", "tax/rules.py"):
        run.call("read_file", module(name[:3], 2), path=folder + name)
    assert f"## Files read, in {folder}\n- cart.py\n- tax/rates.py\n- tax/rules.py" in run.digest(
        3000, kept=0
    )


def test_a_run_of_steps_names_programs_without_their_options():
    run = Run()
    for command in ("pnpm -s test", 'grep -n "from x" a.py', "npm run check", "python3 repro.py"):
        run.call("bash", "ok", command=command)
    assert "ran pnpm test, grep, npm run check, python3 repro.py" in run.busy(40).digest(2000)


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
    digest = Run().call("read_file", result.format(module("tax", 2)), path="tax.py").digest(3000, kept=0)
    assert module("tax", 2).strip() in digest
    assert wrapper not in digest


@pytest.mark.parametrize(
    "refusal",
    [
        "Please always provide EXACTLY ONE action in triple backticks, found 2 actions.\n\nFormat it so.",
        "The user doesn't want to proceed with this tool use. The tool use was rejected.",
    ],
)
def test_a_command_that_was_turned_down_has_written_and_shown_nothing(refusal):
    run = Run().call("bash", refusal, command=f"cat <<'EOF' > fix.py\n{CODE}\nEOF")
    digest = run.call("bash", refusal, command="cat tax.py").digest(3000, kept=0)
    assert "Files changed" not in digest
    assert "=== tax.py" not in digest


def test_sizes_in_a_folders_listing_are_no_ids():
    listing = "total 8\n-rw-r--r-- 1 root root 35617 Oct 24 AUTHORS\ndrwxrwxrwx 9 root root 12288 Oct 24 docs"
    assert "35617" not in Run().call("bash", listing, command="ls -l").busy(25).digest(300, kept=4)
