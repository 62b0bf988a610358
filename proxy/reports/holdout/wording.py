"""The comparison in words, which the command and the dashboard both show."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Literal, NamedTuple

from proxy.reports.holdout.measures import LEAST_CONVERSATIONS, Measure
from proxy.spend.money import dollars

_NEGLIGIBLE_SHARE = 0.05


class Kind(NamedTuple):
    """How a measure is named and read."""

    title: str
    unit: Literal["usd", "calls", "share", "score"]
    harm: str = ""
    """What the compacted conversations did, if it came out worse."""
    more_is_better: bool = False

    @property
    def is_relative(self) -> bool:
        return self.unit in ("usd", "calls")


KINDS = {
    "cost": Kind("Cost of a conversation", "usd"),
    "call_cost": Kind("Cost of a comparable call", "usd"),
    "calls": Kind("Calls in a conversation", "calls", "took more calls"),
    "tool_errors": Kind("Tool calls that failed", "share", "had more tool errors"),
    "failed_calls": Kind("Model calls that failed", "share", "had more failed calls"),
    "failed_ends": Kind("Ended on a failed call", "share", "ended on a failed call more often"),
    "score": Kind("Score", "score", "scored lower", more_is_better=True),
    "success": Kind("Succeeded", "share", "succeeded less often", more_is_better=True),
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def change(measure: Measure) -> float | None:
    """From held out to compacted: as a share for costs and calls, else as a difference."""
    if measure.low is None or measure.held_out is None or measure.compacted is None:
        return None
    difference = measure.compacted - measure.held_out
    return difference / measure.held_out if KINDS[measure.name].is_relative else difference


def is_better(measure: Measure) -> bool | None:
    if measure.verdict not in ("lower", "higher"):
        return None
    return (measure.verdict == "higher") == KINDS[measure.name].more_is_better


def figure(measure: Measure, value: float | None) -> str:
    """One group's figure. Without an interval it would only mislead."""
    if value is None or measure.low is None:
        return "-"
    match KINDS[measure.name].unit:
        case "usd":
            return dollars(Decimal(value))
        case "calls":
            return f"{value:,.1f}"
        case "share":
            return f"{value:.1%}"
    return _short(value)


def finding(measure: Measure) -> str:
    if measure.verdict in ("lower", "higher"):
        return _amount(measure, change(measure) or 0)
    if change(measure) == 0:
        return "the same so far"
    return {"unclear": "may be chance", "too_early": "too early to tell"}.get(measure.verdict, "unknown")


def likely_range(measure: Measure) -> str:
    if measure.low is None or measure.high is None:
        return ""
    ends = sorted((measure.low, measure.high), key=abs) if measure.high < 0 else (measure.low, measure.high)
    first, second = (_amount(measure, end) for end in ends)
    (number, _, words), (_, _, same_words) = first.partition(" "), second.partition(" ")
    return first if first == second else f"{number if words == same_words else first} to {second}"


def _amount(measure: Measure, amount: float) -> str:
    size, unit = abs(amount), KINDS[measure.name].unit
    if unit == "score":
        return f"{_short(float(f'{size:.2g}'))} {'lower' if amount < 0 else 'higher'}"
    if unit == "share":
        return f"{min(100, 100 * size):.1f} points {'lower' if amount < 0 else 'higher'}"
    if amount >= 1:
        return f"{1 + amount:,.{1 if amount < 9 else 0}f} times as {'much' if unit == 'usd' else 'many'}"
    less = "less" if unit == "usd" else "fewer"
    return f"{size:,.{1 if size < 0.01 else 0}%} {less if amount < 0 else 'more'}"


def _short(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e12 else f"{number:.3g}"


def headline(found: Mapping[str, Measure], held: int, compacted: int) -> str:
    """The answer to "does compaction save me money?", and what speaks against it."""
    if min(held, compacted) < LEAST_CONVERSATIONS:
        return (
            f"Too early to tell. {held:,} held-out and {compacted:,} compacted conversations have grown long "
            f"enough to compare, and a first estimate takes {LEAST_CONVERSATIONS} of each."
        )
    harms = [KINDS[name].harm for name, row in found.items() if is_better(row) is False and KINDS[name].harm]
    harmed = f" The compacted conversations {' and '.join(harms)}." if harms else ""
    return _of_costs(found["cost"], found["call_cost"]) + harmed


def _of_costs(whole: Measure, call: Measure) -> str:
    if whole.low is None or whole.high is None:
        return "Costs cannot be compared, since too many calls failed or have no price."
    if whole.verdict != "unclear":
        return f"With compaction, a long conversation cost {finding(whole)} (likely {likely_range(whole)})."
    if max(-whole.low, whole.high) < _NEGLIGIBLE_SHARE:
        return f"Compacted conversations cost about as much as held-out ones (likely {likely_range(whole)})."
    if call.verdict not in ("lower", "higher"):
        return f"Too early to tell. With compaction, a conversation may cost from {likely_range(whole)}."
    return (
        f"Call for call, compacted conversations cost {finding(call)} (likely {likely_range(call)}). "
        "For whole conversations, with any extra calls that they need, it is too early to tell."
    )


def outlook(found: Mapping[str, Measure], compared: int) -> str:
    """How many conversations it would take for the cost of whole ones to bear out that of like calls."""
    whole, call = found["cost"], found["call_cost"]
    if whole.verdict != "unclear" or call.verdict != "lower" or whole.low is None or whole.high is None:
        return ""
    margin = (math.log1p(whole.high) - math.log1p(max(whole.low, -0.999))) / 2
    needed = compared * (margin / math.log1p(change(call) or 0)) ** 2
    if needed < 1.5 * compared:
        return ""
    rounded = round(needed, 1 - len(str(int(needed))))
    return f"A saving of that size would show in whole conversations after roughly {rounded:,.0f} long ones."
