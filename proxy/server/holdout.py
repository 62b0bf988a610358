"""The hold-out: give each conversation its group, and ask the engine what the other group would have got."""

import hashlib

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import hard_limit_tokens, pressure_on
from proxy.compactor import Engine, Plan
from proxy.hashing import encoded
from proxy.server.conversations import LiveConversation
from proxy.settings import Settings, Threshold
from proxy.store import Assignment
from proxy.store.gateway import StoreGateway

_MILLION = 10**6


def drawn(conversation: str, settings: Settings) -> Assignment:
    """The group of a conversation that begins under these settings. It depends on nothing else."""
    share_ppm = round(settings.holdout_share * _MILLION)
    if not share_ppm or settings.shadow:
        return Assignment()
    lot = int.from_bytes(hashlib.sha256(b"holdout:" + encoded(conversation)).digest()[:8]) % _MILLION
    return Assignment("held_out" if lot < share_ppm else "compacted", share_ppm)


async def in_group(
    gateway: StoreGateway, call: Call, conversation: LiveConversation, *, is_new: bool
) -> Call:
    """The call with its conversation's group: the one that it began in, whatever the share has become."""
    if not conversation.group_is_final:
        stored = None if is_new else await gateway.read(lambda store: store.holdout_of(conversation.id))
        # Another call may have drawn meanwhile, under other settings.
        conversation.group = stored or conversation.group or drawn(conversation.id, call.settings)
        conversation.group_is_final = is_new or stored is not None
    if not (conversation.group and conversation.group.group):
        return call
    group, share_ppm = conversation.group
    return replace(call, labels=replace(call.labels, holdout_group=group, holdout_ppm=share_ppm))


def as_in_own_group(call: Call) -> Call:
    """A measured call, under the rules of its group."""
    return _held_out(call) if call.labels.holdout_group == "held_out" else call


async def plan_in_group(engine: Engine, call: Call) -> Plan:
    """The plan for a call's group, marked if the other group's would differ.

    Both groups are put to the same test, so the mark picks like conversations out of each.
    """
    own, held = as_in_own_group(call), _held_out(call)
    if (view := await engine.current_view(own)) is None:
        return await engine.plan(own)
    usual, spared = (pressure_on(view, call.sizes, side.threshold, call.mode) for side in (call, held))
    is_due = (
        bool(view.checkpoint and view.checkpoint.record.conversation != call.labels.conversation)
        or usual.urgency > spared.urgency
        or bool(usual.urgency and usual.limit_tokens != spared.limit_tokens)
        or await engine.would_save_money(call, view)
    )
    plan = await engine.plan(replace(own, labels=replace(own.labels, holdout_due=is_due)))
    return replace(plan, note=plan.note.replace(": ", ": held out; ", 1)) if own.avoids_compaction else plan


def _held_out(call: Call) -> Call:
    """The call with no threshold below the window's.

    Where the window is unknown the threshold stays, since a server may truncate and never refuse.
    """
    window_tokens = call.sizes.window_tokens
    asked, full = (
        hard_limit_tokens(window_tokens, call.threshold),
        hard_limit_tokens(window_tokens, Threshold()),
    )
    threshold = Threshold() if asked and full and asked < full else call.threshold
    return replace(call, avoids_compaction=True, own_threshold=threshold)
