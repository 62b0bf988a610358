"""Read Chat Completions messages as Pleat does, and see what a draft of them would forward."""

import json

from proxy.compaction.checkpoint.view import Kept
from proxy.settings import Settings
from proxy.wire import WIRES
from proxy.wire.reader import RequestReader


def request_of(messages):
    body = json.dumps({"model": "model", "messages": messages}).encode()
    return RequestReader(Settings()).read(WIRES["chat"], body, b"caller")


def forwarded(request, draft):
    history = request.history
    sent = json.loads(request.body)["messages"]
    messages = sent[: history.leading]
    for piece in draft.pieces:
        if isinstance(piece, Kept):
            messages += sent[history.leading + piece.start : history.leading + piece.end]
        else:
            messages.append(json.loads(piece.raw))
    return messages + sent[draft.end :]
