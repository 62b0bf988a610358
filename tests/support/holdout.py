"""Made-up conversations whose cost is known both ways, and trials of the comparison on them.

For the figures in docs/measuring.md: python -m tests.support.holdout
"""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from proxy.reports.holdout import Groups, measures
from proxy.store import Compared, SizeSums

DUE_TOKENS = 60_000
MODELS = {"small": (1000, 2), "medium": (3000, 5), "large": (5000, 3), "largest": (15_000, 0.5)}
"""Nanodollars for a token of input, and how often each is used."""
_POOL = 1000


@dataclass(frozen=True)
class World:
    """How long conversations run, and what compaction does to them."""

    tail: str
    window_tokens: int
    extra_calls: float = 0.05

    def calls(self, chance):
        drawn = chance.lognormvariate(2.3, 1.5) if self.tail == "lognormal" else 5 * chance.paretovariate(1.1)
        return min(2000, int(drawn) + 1)


WORLDS = {
    "lognormal, 200k": World("lognormal", 200_000),
    "lognormal, 1M": World("lognormal", 1_000_000),
    "Pareto, 1M": World("pareto", 1_000_000),
}


@dataclass(frozen=True)
class Habits:
    """What is so of a conversation in either group."""

    model: str
    head_tokens: int
    step_tokens: int
    reply_tokens: float
    miss_rate: float
    error_rate: float
    seed: int

    def run(self, calls, limit_tokens):
        """Its sums, with a compaction whenever the prompt is over the limit."""
        chance, price = random.Random(self.seed), MODELS[self.model][0]
        original = sent = self.head_tokens
        sizes, total, errors, failures = {}, 0, 0, 0
        for _ in range(calls):
            original, sent = original + self.step_tokens, sent + self.step_tokens
            cached = 0 if chance.random() < self.miss_rate else sent - self.step_tokens
            if sent > limit_tokens:
                total += price * (0.1 * sent + 5 * 1000)  # the summary
                sent, cached = self.head_tokens + sent // 5, min(cached, self.head_tokens)
            cost = price * (0.1 * cached + 1.25 * (sent - cached) + 5 * self.reply_tokens)
            count, tokens, nanos = sizes.get(size := min(21, original.bit_length()), (0, 0, 0))
            sizes[size] = count + 1, tokens + original, nanos + int(cost)
            total, errors = total + cost, errors + (chance.random() < self.error_rate)
            failures += chance.random() < 0.01
        succeeded = chance.random() < 0.6
        return Compared(
            "held_out",
            0,
            cost_nanos=int(total),
            calls=calls,
            failed_calls=failures,
            tool_calls=calls,
            tool_errors=errors,
            last_answered_ms=1,
            last_failed_ms=2 * (chance.random() < 0.02),
            sizes=[SizeSums(self.model, size, *sums) for size, sums in sizes.items()],
            score=chance.betavariate(2, 2),
            success=succeeded,
        )


@dataclass(frozen=True)
class Fates:
    """One conversation in each group, and the compacted one's calls had they been held out."""

    held: Compared
    compacted: Compared
    same_calls: Compared


@cache
def pool(world):
    """The conversations in which compaction comes due, and how many there were in all."""
    chance, found, tried = random.Random(1), [], 0
    while len(found) < _POOL:
        tried += 1
        calls, step = world.calls(chance), int(chance.lognormvariate(7, 0.6)) + 1
        head = chance.choice([3000, 12_000, 20_000])
        if (before := (DUE_TOKENS - head) // step + 1) > calls:
            continue
        (model,) = chance.choices(list(MODELS), [often for _, often in MODELS.values()])
        rates = chance.betavariate(1, 25), chance.betavariate(2, 18)
        habits = Habits(model, head, step, chance.lognormvariate(5.5, 0.6), *rates, chance.getrandbits(32))
        longer, full = calls + round(world.extra_calls * (calls - before)), 0.92 * world.window_tokens
        compacted, same_calls = habits.run(longer, DUE_TOKENS + 10_000), habits.run(longer, full)
        # Pleat's own estimate is off, by up to half either way.
        avoided = int((same_calls.cost_nanos - compacted.cost_nanos) * chance.uniform(0.5, 1.5))
        compacted = replace(compacted, group="compacted", avoided_nanos=avoided)
        found.append(Fates(same_calls if longer == calls else habits.run(calls, full), compacted, same_calls))
    return found, tried


def _in_sizes(one, sizes):
    """The cost of its calls of these sizes, with their part of its summaries."""
    part = sum(size.cost_nanos for size in one.sizes if (size.model, size.size_class) in sizes)
    return one.cost_nanos * part / sum(size.cost_nanos for size in one.sizes)


def trials(world, conversations, share, count=100, *, no_difference=False):
    """How often each thing happened, in trials with so many long conversations."""
    everyone, seen = pool(world)[0], Counter()
    chance = random.Random(f"{conversations} {share}")
    true = {
        name: sum(getattr(one.compacted, field) for one in everyone)
        / sum(getattr(one.held, field) for one in everyone)
        - 1
        for name, field in (("cost", "cost_nanos"), ("calls", "calls"))
    }
    while seen["trials"] < count:
        held, others = [], []
        for fates in chance.choices(everyone, k=conversations):
            (held if chance.random() < share else others).append(fates)
        compacted = [
            # Pleat still believes that it saves.
            replace(one.held, group="compacted", avoided_nanos=one.compacted.avoided_nanos)
            if no_difference
            else one.compacted
            for one in others
        ]
        found = {one.name: one for one in measures(Groups([*(one.held for one in held), *compacted]))}
        if "too_early" in (found["cost"].verdict, found["call_cost"].verdict):
            continue  # saying nothing is no feat, so it does not count
        users = Counter((size.model, size.size_class) for one in held for size in one.held.sizes)
        sizes = {size for size, many in users.items() if many >= 3}
        billed = sum(_in_sizes(one.compacted, sizes) for one in others)
        true["call_cost"] = billed / sum(_in_sizes(one.same_calls, sizes) for one in others) - 1
        seen["trials"] += 1
        for name, change in true.items():
            seen[f"{name} covered"] += found[name].low <= change <= found[name].high
        claimed = [name for name, one in found.items() if one.verdict in ("lower", "higher")]
        seen.update(f"{name} claimed" for name in claimed)
        seen["any claimed"] += bool(claimed)
    return seen


if __name__ == "__main__":
    for title, world in WORLDS.items():
        everyone, tried = pool(world)
        costs = sorted(one.held.cost_nanos for one in everyone)
        saving = 1 - sum(one.compacted.cost_nanos for one in everyone) / sum(costs)
        dearest = sum(costs[-len(costs) // 10 :]) / sum(costs)
        print(f"{title}: {_POOL / tried:.0%} are long, saving {saving:.0%}, dearest tenth {dearest:.0%}")
        for conversations, share in ((30, 0.5), (60, 0.5), (120, 0.1), (200, 0.2), (400, 0.5)):
            real, null = (trials(world, conversations, share, no_difference=no) for no in (False, True))
            shown = [
                *(f"{key} {real[key]}" for key in ("cost covered", "call_cost covered", "calls covered")),
                *(f"{key} {real[key]}" for key in ("cost claimed", "call_cost claimed")),
                *(f"falsely {key} {null[f'{key} claimed']}" for key in ("cost", "call_cost", "any")),
            ]
            print(f"  {conversations} at {share:.0%}:", ", ".join(shown), flush=True)
