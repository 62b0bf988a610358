"""A post to the webhook, and the line of text that it has for chat tools."""

import re
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

import aiohttp
from yarl import URL

from proxy import jsonio
from proxy.ledger.money import described, dollars
from proxy.settings.values import EventKind
from proxy.store.records import EventRecord
from proxy.upstream.client import TransportError, UpstreamClient

_POST_SECONDS = 10
_SPENT = "${spent_usd} of ${limit_usd} is spent"
_LINES: dict[EventKind, str] = {
    "budget_warning": f"The budget {{budget}} has passed its warning level for {{whom}}: {_SPENT}",
    "budget_reached": f"The budget {{budget}} is used up for {{whom}}: {_SPENT}",
    "spend_rate": "${spent_usd} was spent within {seconds} seconds{where}",
    "loop": "An agent has repeated the same steps {times} times{where}",
    "stopped": "Stopped {whom}",
    "resumed": "Resumed {whom}",
    "context_level": "A history has {tokens} tokens, of a window of {window_tokens}{where}",
    "compaction_done": "A history was compacted from {tokens_before} to {tokens_after} tokens{where}",
    "compaction_fallback": "A compaction fell back to {method}{where}: {reason}",
    "threshold_unmet": "A prompt stays over the threshold{where}: {reason}",
    "caller_changed": "A conversation went on under another credential{where}",
}
# Names come from clients. With these, one could mention a whole channel or pose as a link.
_MARKUP = str.maketrans("<>[]@`", "‹›()＠'")


def event_text(event: EventRecord) -> str:
    values = defaultdict(lambda: "?", event.detail)
    values["whom"] = described(values["per"], values["subject"])
    values["where"] = f" in {described('conversation', event.conversation)}" if event.conversation else ""
    line = re.sub(r"\$(\d+\.\d+)", _rounded, _LINES[event.kind].format_map(values))
    return f"Pleat: {line.translate(_MARKUP).replace('://', ':∕∕').rstrip('.')}."


def _rounded(found: re.Match[str]) -> str:
    return dollars(Decimal(found[1]))


async def post(client: UpstreamClient, url: str, fields: Mapping[str, object], text: str) -> int:
    """The webhook's status, or 0 if it gave none. Slack and its kind show `text`, and Discord `content`."""
    try:
        async with client.session.post(
            url,
            data=jsonio.dumps({**fields, "text": text, "content": text}),
            headers={"content-type": "application/json"},
            proxy=client.proxy_for(URL(url)),
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=_POST_SECONDS),
        ) as reply:
            return reply.status
    except TransportError:
        return 0
