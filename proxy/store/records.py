"""What is stored, as plain data. Times are Unix milliseconds; money is whole nanodollars (10^-9 USD).

Text that came from a client may hold NUL or a lone surrogate. Labels are cleaned before they get here.
The fields marked "exact" must come back unchanged whatever they hold.
"""

import hashlib
import re
from typing import Any, Literal, get_args

from msgspec import Struct

from proxy.compaction import CheckpointRecord, Prefix, SummaryRecord
from proxy.settings.values import EventKind

Purpose = Literal["client", "attempt", "summary", "analysis", "extra"]
"""An `attempt` is a client's call that the provider refused and Pleat sent again in another form. An `extra`
is work for a client's call that the provider reported apart from it: on another model, or later."""
Outcome = Literal["ok", "error", "incomplete", "partial", "rejected", "refused"]
"""`incomplete`: the provider broke off. `partial`: the client left. `rejected`: a summary that was of
no use. `refused`: a budget or a stop held the call back, and nothing went upstream."""
UsageSource = Literal["reported", "estimated", "none"]
CostSource = Literal["provider", "settings", "catalogue", "unknown", "none", "pending"]
"""`none`: there was nothing to bill. `pending` exists only in the journal, until the prices have loaded."""
Subject = Literal["conversation", "end_user", "tag", "caller"]
"""A label by which calls can be capped, stopped and forgotten."""
SUBJECTS: tuple[Subject, ...] = get_args(Subject)
Per = Subject | Literal["total"]
MissCause = Literal[
    "system", "tools", "history", "settings", "model", "expired", "unmarked", "compaction", "unknown"
]
HoldoutGroup = Literal["", "held_out", "compacted"]
"""`compacted` is the group that Pleat treats as usual. Empty for a conversation outside the hold-out."""


class CallRecord(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="call"):
    """One upstream call."""

    id: str
    at_ms: int
    purpose: Purpose = "client"
    conversation: str = ""
    task: str = ""
    """A hash of the opening messages. Runs of one task share it."""
    turn: int = 0
    """The turn that this call produced, from 1. 0 where the request has no history."""
    caller: str = ""
    tag: str = ""
    upstream: str = ""
    api: str = ""
    """`chat`, `responses`, `messages` or `other`."""
    request_model: str = ""
    response_model: str = ""
    service_tier: str = ""
    region: str = ""

    # The first three are disjoint and add up to the input. The others are parts of those or of the output.
    uncached_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    input_audio_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    output_audio_tokens: int = 0
    web_searches: int = 0
    input_image_tokens: int = 0
    output_image_tokens: int = 0
    audio_seconds: int = 0
    file_searches: int = 0
    requests: int = 1
    """How many requests the usage adds up, as a batch's does. 0 where the provider does not say."""
    usage_source: UsageSource = "none"

    tokens_original: int = 0
    tokens_forwarded: int = 0
    window_tokens: int = 0
    """The usable window. 0 when it is unknown."""
    # Where the tokens of the client's own request go.
    system_tokens: int = 0
    tool_schema_tokens: int = 0
    result_tokens: int = 0
    dialogue_tokens: int = 0
    compaction: str = ""
    """What was done, or why nothing, as in the reply header."""
    checkpoint_id: str = ""
    # The input of the call that was not made: the original, or in shadow mode the compacted one.
    other_uncached_tokens: int = 0
    other_cache_read_tokens: int = 0
    other_cache_write_tokens: int = 0
    other_output_tokens: int = 0
    shadow: bool = False

    status: int = 0
    """The upstream's HTTP status. 0 when it gave none."""
    outcome: Outcome = "ok"
    error_class: str = ""
    latency_ms: int = 0
    added_us: int = 0
    """How long the call spent in Pleat before it was forwarded."""

    cost_source: CostSource = "pending"
    cost_nanos: int | None = None
    """None when the price is unknown."""
    # The cost by kind of token. They add up to `cost_nanos` less any fees for server-side tools.
    uncached_nanos: int = 0
    cache_read_nanos: int = 0
    cache_write_nanos: int = 0
    output_nanos: int = 0
    saved_nanos: int = 0
    """The cached original's cost less the real one. A summary's is minus its cost, so sums are net."""
    shadow_saved_nanos: int = 0
    cost_omits: str = ""
    """The charges that the cost is known to leave out, with spaces between them."""
    stand_in_model: str = ""
    """For a model without a price, the nearest of its family that has one."""
    stand_in_nanos: int = 0
    """The cost at that model's prices. Only budgets count it."""
    job: str = ""
    """A hash that the rows of one batch, or of other work that outlasts its call, have in common."""
    subscription: str = ""
    """`claude` or `chatgpt`, where a plan covered the call. Its cost is then a list-price equivalent."""

    # Signs, in its newest turn, that the model missed something that was folded.
    files_reread: int = 0
    edits_failed: int = 0
    unfoldings: int = 0

    thread: str = ""
    """Its part in its conversation: `main`, `subagent NAME` or `side PURPOSE`. Empty if unknown."""
    exchange: str = ""
    """A hash of its history's latest reply and what that answered, by which later calls find this one."""

    error_message: str = ""
    """What the provider said of a failure, without credentials; else why not, or why Pleat refused."""

    cache_miss: str = ""
    """Why and where it missed a cache that it should have hit. The first word is the cause."""
    cache_miss_cause: MissCause | Literal[""] = ""
    cache_miss_tokens: int = 0
    """The input that the call before had sent too, and that was not read from the cache."""
    cache_miss_nanos: int = 0
    """The cost, less what it would have been with a hit."""
    tool_set: str = ""
    """A hash of the caller and its tools' names. Empty on a first call, and where the tools are small."""
    tool_schema_nanos: int = 0
    """The part of the cost that paid for that set's definitions."""
    unused_tools: str = ""
    """Now and then, those of the set that were never called, each with its share of it, as a JSON object."""
    in_loop: bool = False
    """It carried on a loop that had already been noticed."""

    holdout_group: HoldoutGroup = ""
    holdout_ppm: int = 0
    """The share that was held out when its conversation began, in millionths."""
    holdout_due: bool = False
    """In the other group it would have been treated differently."""
    # The steps that its newest turn reports back. They are counted only in a conversation with a group.
    tool_calls: int = 0
    tool_errors: int = 0

    end_user: str = ""
    project: str = ""
    """The one that the call names. A row that is read has its conversation's in place of none."""
    trace_id: str = ""
    provider_request_id: str = ""
    compactions: int = 0
    """1 if it made the compaction that it forwarded."""

    erased: bool = False
    """The row's text has been forgotten, and `conversation` is an alias."""

    @property
    def is_unpriced(self) -> bool:
        """Whether all or part of its cost is unknown."""
        return self.cost_nanos is None or bool(self.cost_omits)

    @property
    def budget_nanos(self) -> int:
        """What it takes from a budget."""
        return (self.cost_nanos or 0) + self.stand_in_nanos

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens


class Anchor(Struct, frozen=True):
    """Enough of a checkpoint or summary to tell whether it is worth loading."""

    kind: Literal["checkpoint", "summary", "refusal"]
    """A refusal has the id of the checkpoint that it rules out."""
    id: str
    prefix: Prefix
    generation: int = 0


class RefusalRecord(Struct, frozen=True, tag="refusal"):
    """A checkpoint that a provider has refused. It is never forwarded again."""

    id: str
    at_ms: int
    conversation: str
    prefix: Prefix


class RunRecord(Struct, frozen=True, tag="run"):
    """Tells apart the conversations that open with the same messages."""

    root: str
    opening: str
    ordinal: int
    at_ms: int
    conversation: str = ""


class StartRecord(Struct, frozen=True, omit_defaults=True, tag="start"):
    """How a conversation began, and what a person knows it by."""

    conversation: str
    at_ms: int
    caller: str
    question: str = ""
    """A hash of what its first call asked last. Empty where the client names the conversation."""
    prompt: str = ""
    """A hash of all that call's messages."""
    continued: bool = False
    """A later call has gone on from it."""
    agent: str = ""
    project: str = ""
    title: str = ""
    audience: str = ""
    """A keyed hash of its tag and end user."""
    system: str = ""
    """A hash of its system text, where its first call came with a history that others may share."""
    # As aliases, by which it is forgotten even if its call never gets a row.
    end_user: str = ""
    tag: str = ""


class NameRecord(Struct, frozen=True, tag="name"):
    """The conversation that one caller means by a name or a session's id."""

    name: str
    caller: str
    conversation: str
    at_ms: int


class ObjectRecord(Struct, frozen=True, omit_defaults=True, tag="object"):
    """Something that a provider keeps for a caller, such as a response, a conversation or a file."""

    key: str
    """A hash of the provider's id for it."""
    caller: str
    """As its alias."""
    at_ms: int
    conversation: str = ""
    tokens: int = 0
    """The size of the history that it stands for. 0 if it is none, or if that is unknown."""
    lead: str = ""
    """For an item, its response. For a response, the last one before its prompt was sent whole.

    It is that response's id, encrypted with this object's.
    """
    end_user: str = ""


class JobLease(Struct, frozen=True):
    """A summary that some process is writing."""

    id: str
    prefix: Prefix
    expires_at_ms: int


class EventRecord(Struct, kw_only=True, tag="event"):
    """Something that the user may want to be told of, such as a budget that was reached."""

    id: str
    """Derived from what happened, so that the same event is stored once."""
    at_ms: int
    kind: EventKind
    conversation: str = ""
    caller: str = ""
    tag: str = ""
    end_user: str = ""
    detail: dict[str, Any] = {}


class ScoreRecord(Struct, kw_only=True, tag="score"):
    """An evaluation's verdict on a conversation or a call."""

    at_ms: int
    conversation: str
    call_id: str = ""
    """Empty for a score of the whole conversation."""
    score: float | None = None
    success: bool | None = None


class Stop(Struct, frozen=True):
    """An order to refuse one subject's calls until it is lifted."""

    per: Per
    subject: str
    """Empty for `total`, and an alias once it is forgotten."""
    at_ms: int


class QuotaRecord(Struct, frozen=True, tag="quota"):
    """How much of one window of a subscription is used, by the provider's latest reply to a caller."""

    caller: str
    plan: str
    window_minutes: int
    used_ppm: int
    """In millionths of the quota."""
    resets_at_ms: int | None
    at_ms: int


Record = (
    CallRecord
    | QuotaRecord
    | SummaryRecord
    | CheckpointRecord
    | RefusalRecord
    | RunRecord
    | StartRecord
    | NameRecord
    | ObjectRecord
    | EventRecord
    | ScoreRecord
)


_PREFIX, _DIGITS = "erased:", 16
_ALIAS = re.compile(f"{_PREFIX}[0-9a-f]{{{_DIGITS}}}")
ALIAS_LIKE = _PREFIX + "_" * _DIGITS
"""The pattern of an alias, for SQL."""


def alias(name: str) -> str:
    """What stands in for a subject's name once it is erased, so that budgets and stops still find it.

    It is a hash of the name. An alias and the empty name stand for themselves.
    """
    if not name or is_alias(name):
        return name
    return _PREFIX + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGITS]


def is_alias(name: str) -> bool:
    return _ALIAS.fullmatch(name) is not None
