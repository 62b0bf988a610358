"""The lines still in use: the latest known content of what the agent is working on."""

import re
from collections.abc import Sequence

from proxy.compaction.digest import layout
from proxy.compaction.digest.sources import Kind, Source
from proxy.compaction.digest.text import GAP, rough_tokens

_LINE_NUMBER = re.compile(r"^ {0,8}\d{1,7}(?:[\t→]|[:|] ?)", re.MULTILINE)


def excerpt_lines(sources: Sequence[Source], folded: int, visible: str, budget_tokens: float) -> list[str]:
    seen = {line.strip() for line in _LINE_NUMBER.sub("", visible).split("\n")}
    edited = {source.origin for source in sources if source.kind is Kind.WRITTEN}
    rewritten: set[str] = set()
    chosen: list[list[str]] = []
    for source in reversed(sources):
        if source.turn < folded and source.origin in edited and source.origin not in rewritten:
            lines = [layout.excerpt_title(source.origin, source.turn)]
            for line in _LINE_NUMBER.sub("", source.text).split("\n"):
                if len(line.strip()) > 12 and line.strip() in seen:
                    lines += [GAP] * (lines[-1] != GAP)
                else:
                    lines.append(line)
            cost = rough_tokens("\n".join(lines))
            if cost <= budget_tokens and len(lines) > 2:
                budget_tokens -= cost
                chosen.append(lines)
                seen.update(map(str.strip, lines))
        seen.update(
            set(map(str.strip, source.replaces.split("\n"))) - set(map(str.strip, source.text.split("\n")))
        )
        if source.whole:
            rewritten.add(source.origin)
    return [line for lines in reversed(chosen) for line in lines]
