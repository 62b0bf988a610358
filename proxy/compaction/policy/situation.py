"""Put a call into the numbers that the policy decides on."""

from bisect import bisect_left
from dataclasses import replace

from proxy.call import Call
from proxy.compaction.checkpoint.view import View
from proxy.compaction.policy import tuning
from proxy.compaction.policy.allowance import Allowance, checkpoint_tokens
from proxy.compaction.policy.caps import exceeded_cap
from proxy.compaction.policy.rules import Decision, Needs, Situation, Urgency, decide, hard_limit_tokens
from proxy.history.message import Role
from proxy.settings import Threshold


def decision_for(call: Call, view: View, needs: Needs | None = None) -> Decision:
    """What the policy decides for a call, or what its x-pleat-compact header forces."""
    situation = _situation(call, view)
    if needs:
        situation = replace(situation, needs=replace(needs, tokens=call.sizes.scaled(needs.tokens)))
    return _decision(call, view, situation)


def held_out_decision(call: Call, view: View) -> Decision:
    """The decision for a held-out conversation: with no eye on money, and no threshold below the window's.

    Where the window is unknown the threshold stays, since a server may truncate and never refuse.
    """
    usual = _situation(call, view)
    asked, full = (hard_limit_tokens(usual.window_tokens, one) for one in (usual.threshold, Threshold()))
    threshold = Threshold() if asked and full and asked < full else usual.threshold
    decision = _decision(call, view, replace(usual, threshold=threshold, price=None))
    return replace(decision, reason=f"held out; {decision.reason}")


def _decision(call: Call, view: View, situation: Situation) -> Decision:
    settings, history = call.settings, call.request.history
    decision = decide(situation, settings)
    if call.request.compacts and decision.urgency < Urgency.MUST:
        decision = replace(decision, urgency=Urgency.NONE, reason="the client is compacting its history")
    decision = _with_caps(decision, call, view)
    if call.mode != "force" or decision.urgency is Urgency.MUST or view.made_at == len(history):
        return decision
    turns = len(history.turn_starts)
    if turns < 2 or (
        turns <= settings.keep_turns + 1 and situation.removable_tokens < tuning.SHORT_HISTORY_TOKENS
    ):
        return replace(decision, urgency=Urgency.NONE, reason="the history is too short to compact")
    return replace(decision, urgency=Urgency.MUST, reason="x-pleat-compact forced it", wants_summary=True)


def _with_caps(decision: Decision, call: Call, view: View) -> Decision:
    """The decision, made more urgent by a cap on bytes or images."""
    if decision.urgency is Urgency.MUST or not (near := exceeded_cap(call.sizes, view, tuning.PREPARE_SHARE)):
        return decision
    if over := exceeded_cap(call.sizes, view):
        media_first = decision.urgency < Urgency.WHEN_READY and call.mode != "force"
        return replace(decision, urgency=Urgency.MUST, reason=over, media_first=media_first)
    if decision.urgency is Urgency.NONE and not view.can_fold_media():
        return replace(decision, urgency=Urgency.PREPARE, reason=near)
    return decision


def allowance_for(call: Call, view: View, limit_tokens: int | None) -> Allowance:
    """How large the checkpoint that follows the view's may be, in Pleat's count."""
    history, standing = view.request.history, view.request.standing_tokens
    limit = call.sizes.unscaled(limit_tokens)
    room = None if limit is None else limit - standing
    removable = view.tokens() - standing - history.tokens(history.newest_start)
    pressed = call.mode == "force" or (limit and view.tokens() > tuning.EARLIEST_SHARE * limit)
    share = call.settings.keep_share * (1 if pressed else tuning.MONEY_SHARE)
    total, most = (
        checkpoint_tokens(removable, room, share, needed)
        for needed in (0, int(tuning.MOST_OF_REMOVABLE * removable))
    )
    return Allowance(total, most, room)


def _situation(call: Call, view: View) -> Situation:
    """The call in numbers. Earlier calls' sizes are read off the history, so a restart changes nothing."""
    history, threshold, tokens = call.request.history, call.model_settings.threshold, view.tokens()
    earlier, size, end = [], tokens, len(history)
    if tokens > tuning.SMALL_PROMPT_TOKENS:
        for start in reversed(history.turn_starts[bisect_left(history.turn_starts, view.made_at) :]):
            size, end = max(0, size - history.tokens(start, end)), start
            earlier.append(call.sizes.scaled(size))
    replied = None
    if earlier and view.made_at == history.leading:
        replied = call.sizes.scaled(
            sum([entry.tokens for entry in history.entries if entry.role is Role.ASSISTANT])
        )
    assert threshold
    return Situation(
        tokens=call.sizes.scaled(tokens),
        standing_tokens=call.sizes.scaled(call.request.standing_tokens),
        newest_tokens=call.sizes.scaled(history.tokens(history.newest_start)),
        earlier_tokens=earlier[::-1],
        window_tokens=call.sizes.window_tokens,
        threshold=threshold,
        price=call.price if earlier else None,
        buys_summaries=call.settings.buys_summaries
        and history.tokens(view.summary_end) > tuning.SUMMARY_DUE_SHARE * history.tokens(history.opening_end),
        cache_expired=call.cache.warm is False,
        provider_caches=call.cache.provider_caches,
        replied_tokens=replied,
        summary_from_cache=bool(earlier) and _can_summarize_from_cache(call, view),
    )


def _can_summarize_from_cache(call: Call, view: View) -> bool:
    request = call.request
    # Reading the tools takes time, and far below the floor no summary is weighed against its price.
    matters = 2 * call.sizes.scaled(view.tokens()) >= call.settings.saving_floor_tokens
    return view.can_be_summarized(len(request.history)) and (
        not matters or request.wire.can_answer_freely(request)
    )
