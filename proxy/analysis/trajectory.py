"""A run step by step: what each turn did, how that went and what it cost."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from proxy.activity import Loop, StepFact, actions_of, facts_of_actions, find_loops, find_skills
from proxy.history.turn import Turn
from proxy.jsonio import JsonObject
from proxy.spend.money import usd
from proxy.store.records import CallRecord
from proxy.text.lines import one_line
from proxy.transcripts import Recorded

_SAID_CHARS = 400


def trace(recorded: Recorded, calls: Sequence[CallRecord], call_scores: Mapping[str, float]) -> JsonObject:
    """`calls` are all the conversation's ledger rows. Each is counted once: in a turn, or beside them."""
    actions = [action for turn in recorded.turns for action in actions_of(turn)]
    facts = facts_of_actions(actions)
    steps_of: dict[int, list[StepFact]] = {}
    for step in facts.steps:
        steps_of.setdefault(step.turn, []).append(step)
    calls_of: dict[int, list[CallRecord]] = {}
    for call in calls:
        turn = recorded.call_turns.get(call.id, 0)
        calls_of.setdefault(turn if turn < len(recorded.turns) else 0, []).append(call)
    beside = calls_of.get(0, [])
    return {
        "trajectory": [
            _turn(turn, steps_of.get(turn.number, []), calls_of.get(turn.number, []), call_scores)
            for turn in recorded.turns[1:]
        ],
        "summaries": spend_of([call for call in beside if call.purpose == "summary"]),
        "other_calls": spend_of([call for call in beside if call.purpose != "summary"]),
        "tools": _tools(facts.steps),
        "tool_errors": [asdict(step) for step in facts.steps if step.failed],
        "loops": [_loop(loop, facts.steps, calls_of) for loop in find_loops(actions)],
        "skills": [asdict(use) for use in find_skills(actions)],
        "files_changed": facts.files_changed,
    }


def spend_of(calls: Sequence[CallRecord]) -> JsonObject:
    """Under the names that reports use."""
    return {
        "calls": len(calls),
        "input_tokens": sum(c.input_tokens for c in calls),
        "cached_tokens": sum(call.cache_read_tokens for call in calls),
        "output_tokens": sum(call.output_tokens for call in calls),
        "cost_usd": usd(sum(call.cost_nanos or 0 for call in calls)),
        "estimated_calls": sum(call.usage_source == "estimated" for call in calls),
        "subscription_calls": sum(bool(call.subscription) for call in calls),
        "unpriced_calls": sum(call.is_unpriced for call in calls),
    }


def _turn(
    turn: Turn, steps: Sequence[StepFact], calls: Sequence[CallRecord], call_scores: Mapping[str, float]
) -> JsonObject:
    return {
        "turn": turn.number,
        "said": one_line(turn.prose, _SAID_CHARS),
        "steps": [{k: v for k, v in asdict(step).items() if k != "turn"} for step in steps],
        "cancelled_steps": len(turn.all_steps) - len(turn.steps),
        "user_said": one_line(turn.user_text, _SAID_CHARS),
        "call_ids": [call.id for call in calls],
        "score": next((call_scores[call.id] for call in reversed(calls) if call.id in call_scores), None),
    } | spend_of(calls)


def _tools(steps: Sequence[StepFact]) -> list[JsonObject]:
    tools: dict[str, JsonObject] = {}
    for step in steps:
        tally = tools.setdefault(step.tool, {"tool": step.tool, "steps": 0, "failed": 0})
        tally["steps"] += 1
        if step.failed:
            tally["failed"] += 1
    return sorted(tools.values(), key=lambda tally: -tally["steps"])


def _loop(loop: Loop, steps: Sequence[StepFact], calls_of: Mapping[int, list[CallRecord]]) -> JsonObject:
    first, last = steps[loop.steps[0]].turn, steps[loop.last_step].turn
    return {
        "kind": loop.kind,
        "first_turn": first,
        "last_turn": last,
        "times": loop.times,
        "steps": [f"{steps[at].tool} {steps[at].argument}".strip() for at in loop.steps],
    } | spend_of([call for turn in range(first, last + 1) for call in calls_of.get(turn, [])])
