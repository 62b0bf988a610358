"""What the newest turn shows of the checkpoint before it: what to unfold, and what was forgotten."""

from proxy.activity import actions_of
from proxy.call import Call
from proxy.compaction.checkpoint.view import View
from proxy.compaction.plan import Forgetting, Plan
from proxy.compaction.unfold.finds import turns_naming
from proxy.compaction.unfold.triggers import Trigger, folded_path, triggers_in
from proxy.history.message import Role


def may_unfold(plan: Plan) -> bool:
    """Whether something is folded, and the plan ends in a turn that the provider has not seen yet."""
    request, view = plan.call.request, plan.view
    return bool(
        (view.checkpoint or plan.call.settings.recall_folder)
        and (view.end < len(request.history) or plan.switched)
        and request.history.entries[-1].role is not Role.ASSISTANT
        and not request.compacts
    )


def read_signs(call: Call, view: View, previous: View) -> tuple[list[Trigger], Forgetting]:
    """The triggers for what `view` has folded, and the signs that the model missed what `previous` had."""
    history, layout = call.request.history, view.layout
    (turn,) = history.turns(len(history.turn_starts))
    actions = actions_of(turn)
    triggers = [
        trigger
        for trigger in triggers_in(turn, actions, layout.folded_files, list(layout.folded_instructions))
        if (call.settings.recall_passages if trigger.cause == "recall" else view.checkpoint)
    ]

    def folded(paths: list[str]) -> set[str]:
        return set(filter(None, (folded_path(path, previous.layout.folded_files) for path in paths)))

    read = folded([path for action in actions for path in action.files.read])
    failed = folded([edit.path for one in actions if one.outcome.failed for edit in one.attempted.edits])
    # Once a file has been read again, the compaction is not to blame for what follows.
    first_after = history.turns_before(previous.made_at) + 1
    reread = [path for path in read if turns_naming(history, path, first_after)[:1] == [turn.number]]
    return triggers, Forgetting(len(reread), len(failed))
