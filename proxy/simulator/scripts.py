"""Replies for when nobody wrote a script."""

from itertools import cycle

from proxy.simulator.exchange import Received, Reply

SUMMARY_HEADINGS = ("Context", "Decisions", "Progress", "Blockers", "Topics", "Next steps")
_SUMMARY_TOKENS = 800
_LINE_TOKENS = 16


def short_text(received: Received) -> Reply:
    return Reply("Done.")


def stand_in_summary(received: Received) -> Reply:
    """A made-up summary.

    As long as a real summary, so that it costs as much, but it quotes nothing of the conversation.

    Whatever a replay finds still in view was therefore kept by Pleat's own code.
    """
    limit_tokens = received.prompt.reply_limit_tokens or 2 * _SUMMARY_TOKENS
    tokens = min(_SUMMARY_TOKENS, received.tokens // 16, limit_tokens // 2)
    sections = {heading: ["- (simulated)"] for heading in SUMMARY_HEADINGS}
    for number, heading in zip(range(tokens // _LINE_TOKENS - 3), cycle(SUMMARY_HEADINGS[:4])):
        sections[heading].append(f"- Stand-in line {number + 1}: a model would write a real note here.")
    sections["Topics"] = ["simulated summary"]
    return Reply("\n\n".join("\n".join([f"## {name}", *lines]) for name, lines in sections.items()))
