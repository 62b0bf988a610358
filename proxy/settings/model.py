"""Every setting. The docstrings here are the text of docs/settings.md and config/pleat.example.toml."""

from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from proxy.locations import default_data_dir
from proxy.settings.values import (
    AnyCase,
    BaseUrl,
    Bytes,
    EventKinds,
    Location,
    Names,
    Patterns,
    Seconds,
    Share,
    ShareOrZero,
    Threshold,
    ThresholdValue,
    Tokens,
    Url,
    Usd,
)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class ModelSettings(Table):
    """Settings for the models whose name matches a pattern. For each setting, the first match wins."""

    context_window: Tokens | None = None
    """The input limit of these models."""
    threshold: ThresholdValue | None = None
    """The threshold for these models."""
    one_slot: bool | None = None
    """Whether the server of these models answers one call at a time."""
    price_as: str | None = None
    """Take prices and the window from this model's catalogue entry. For aliases and Azure deployments."""
    input_usd_per_mtok: Usd | None = None
    """Your own price for a million input tokens. It wins over the catalogue."""
    output_usd_per_mtok: Usd | None = None
    """Your own price for a million output tokens."""
    cache_read_usd_per_mtok: Usd | None = None
    """Your own price for cache reads. Unset, they cost as much as input."""
    cache_write_usd_per_mtok: Usd | None = None
    """Your own price for cache writes. Unset, they cost as much as input."""
    long_cache_write_usd_per_mtok: Usd | None = None
    """Your own price for writes to a cache that lives an hour or more. Unset, as other writes."""

    @model_validator(mode="after")
    def _prices_are_whole(self) -> "ModelSettings":
        priced = any(name.endswith("_mtok") for name in self.model_fields_set)
        if priced and (self.input_usd_per_mtok is None or self.output_usd_per_mtok is None):
            raise ValueError("a price needs both input_usd_per_mtok and output_usd_per_mtok")
        return self


class NamedUpstream(Table):
    """Another provider, reached at `/u/NAME/v1` or by the model that a request names."""

    url: BaseUrl
    """Its base URL, with its `/v1`."""
    serves: Names = ()
    """Patterns of the model names that go there."""
    key_env: str | None = None
    """The environment variable that holds its key. Clients then need `client_keys`."""
    key_header: Annotated[Literal["authorization", "x-api-key", "api-key"], AnyCase] | None = None
    """The header for that key. Unset: `api-key` for Azure, `x-api-key` for Messages, else `authorization`."""
    forward_credential: bool = False
    """Send it the client's own credential on calls routed by `serves`. Calls to `/u/NAME` always do."""
    context_window: Tokens | None = None
    """The input limit of its models."""
    models: dict[str, ModelSettings] = {}
    """Model settings for this upstream alone, as `[upstreams.NAME.models."PATTERN"]`."""


class Budget(Table):
    """A cap on spend, summaries included."""

    usd: Usd
    """The cap, in dollars."""
    per: Annotated[Literal["conversation", "end_user", "tag", "caller", "total"], AnyCase] = "total"
    """What has a cap of its own: each conversation, end user, tag or caller, or everything together."""
    only: str | None = None
    """A pattern. The budget then covers only the subjects whose name matches it."""
    period: Annotated[Literal["day", "week", "month", "lifetime"], AnyCase] = "lifetime"
    """When it starts afresh. That goes by the server's time zone, and a week begins on Monday."""
    warn_at: Share = 0.8
    """The share of the cap at which it warns."""
    action: Annotated[Literal["refuse", "log"], AnyCase] = "refuse"
    """What happens at the cap."""


class Settings(Table):
    # Server
    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback, the dashboard, API and metrics need `admin_token`."""
    port: int = Field(8787, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    workers: int = Field(1, ge=1, le=256)
    """Server processes that share the port and the database."""
    data_dir: Location = Field(default_factory=default_data_dir)
    """The folder for the ledger, checkpoints and vocabulary. Default: `$XDG_DATA_HOME/pleat`."""
    database: str | None = Field(None, repr=False)
    """A `postgresql://` URL, to use in place of the SQLite file in the data folder."""
    shadow: bool = False
    """Forward everything untouched, buy no summaries, and report what compaction would have saved."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    """The least severe log line that is written."""
    log_format: Annotated[Literal["auto", "console", "json"], AnyCase] = "auto"
    """`auto` is `console` on a terminal and `json` elsewhere."""
    shutdown_grace_seconds: Seconds = 30
    """How long open calls may go on after SIGTERM."""

    # Upstream
    upstream: BaseUrl | None = None
    """What `OPENAI_BASE_URL` was before, with its `/v1`. Unset: OpenAI."""
    upstream_key_env: str | None = None
    """The environment variable with a key for `upstream`. Unset, each client's own credential is sent."""
    anthropic_upstream: BaseUrl | None = None
    """What `ANTHROPIC_BASE_URL` was before, without `/v1`. Unset: `upstream` if set, else Anthropic."""
    anthropic_key_env: str | None = None
    """The environment variable with a key for `anthropic_upstream`."""
    gemini_upstream: BaseUrl | None = None
    """The origin for Gemini's own API, by key or on Vertex. Unset: `upstream` if set, else Google."""
    gemini_key_env: str | None = None
    """The environment variable with a key for `gemini_upstream`."""
    bedrock_upstream: BaseUrl | None = None
    """The origin of Bedrock's runtime in your region. Unset: `anthropic_upstream`, else `upstream`."""
    bedrock_key_env: str | None = None
    """The environment variable with a Bedrock API key for `bedrock_upstream`."""
    vertex_upstream: BaseUrl | None = None
    """The base URL for Claude on Vertex. Unset: `anthropic_upstream`, else `upstream`, else Google."""
    ca_bundle: Location | None = None
    """A PEM file of certificates to trust beside the system's."""
    connect_timeout_seconds: Seconds = 15
    """How long connecting to an upstream may take."""
    idle_timeout_seconds: Seconds = 900
    """How long an upstream may send nothing. A steady stream is never cut."""

    # Counting
    download_vocabulary: bool = True
    """Let tiktoken download its vocabulary once. Without the file, Pleat estimates."""
    discover_window: bool = True
    """Ask the upstream for a model's window and its number of slots, where no setting gives them."""

    # Compaction
    context_window: Tokens | None = None
    """The input limit, with nothing taken off for the reply. Only an overflow error lowers it."""
    threshold: ThresholdValue = Threshold()
    """`auto`; a hard limit in tokens (`100k`) or of the window (`80%`); or `off`, which only monitors."""
    keep_turns: int = Field(4, ge=1)
    """The turns before the newest that a compaction keeps in full. One for money needs this to be set."""
    keep_share: Share = 0.28
    """The share of the removable tokens that a compaction aims to keep. Unset, one for money aims at 5%."""
    flatten_tool_calls: Annotated[Literal["completed", "all", "none"], AnyCase] = "completed"
    """Which kept tool turns become plain text: all but the newest, all, or none."""
    saving_floor_tokens: Tokens = 40_000
    """A prompt below this size is never compacted just to save money."""
    saving_patience: float = Field(1.3, gt=0)
    """Compact once carrying old turns has cost this many compactions. A run may end before one has paid."""
    cache_lifetime_seconds: Seconds = 600
    """The pause after which the provider's prompt cache counts as expired, unless the request sets one."""
    add_cache_markers: bool = False
    """Add cache markers for Claude from a conversation's second call on, if the client sends none."""
    holdout_share: ShareOrZero = 0
    """The share of new conversations that are compacted only to fit the window, for reports to compare."""
    pin_marker: str = Field("@pin", min_length=1)
    """A paragraph of a user's message that holds this marker is always kept word for word."""
    pin_patterns: Patterns = ()
    """Regular expressions. What they match in a user's message is always kept word for word."""
    observation_patterns: Patterns = ()
    """Regular expressions for user messages that are really tool output, beside the built-in ones."""
    note_patterns: Patterns = ()
    """Regular expressions for the start of user or system text that your agent adds for one turn only."""
    user_answer_tools: Names = ()
    """Your agent's tools whose result is the user's own answer. It is kept with its question."""
    instruction_tools: Names = ()
    """Your agent's tools whose result is a standing instruction, such as a skill or a policy."""

    # Summaries
    summarizer: str = Field("same", min_length=1)
    """The model that writes summaries: `same` as the request's, `none`, or another at the same provider."""
    summarizer_upstream: BaseUrl | None = None
    """A Chat Completions server for summaries. It never gets the client's credential."""
    summarizer_key_env: str | None = None
    """The environment variable with a key for `summarizer_upstream`."""
    summary_prompt: str | None = None
    """Replaces the built-in instruction for summaries."""
    summary_prompt_extra: str | None = None
    """Is added to the instruction for summaries."""
    summary_max_tokens: Tokens = Field(4000, ge=1000)
    """The reply limit of a summary call, reasoning included. At least 1,000."""
    summary_wait_seconds: Seconds = 45
    """How long a call at a hard limit waits for a summary before it goes on without."""
    summary_timeout_seconds: Seconds = 180
    """How long one summary call may take."""
    summary_max_pieces: int = Field(6, ge=1)
    """The most pieces that a history too long for the summarizer is summarized in."""
    summary_max_usd: Usd = Decimal(1)
    """The most that the input of one summary in pieces may cost. Beyond it, the transcript is thinned."""
    summarizer_rest_seconds: Seconds = 120
    """How long a summarizer that keeps failing is left alone."""
    one_slot: bool | None = None
    """The upstream answers one call at a time, so summaries wait for a hard limit. Unset: as it says."""

    # Recall
    recall_passages: int | None = Field(None, ge=0)
    """The most passages for a user's message; 0 turns recall off. Unset: 3, or 60 for a chat's question."""
    recall_min_score: float | None = Field(None, ge=0, le=1)
    """The score, from 0 to 1, that a passage needs. Unset: 0.3, or 0.2 for a chat's question."""
    recall_passage_tokens: Tokens = 200
    """The length of a passage."""
    recall_folder: Location | None = None
    """A folder of your own text documents to recall from as well. Every caller can receive its text."""

    # Spend
    budget_reply_tokens: Tokens = 4096
    """The reply that a budget reserves for a call that sets no reply limit."""
    budget_unpriced: Annotated[Literal["allow", "refuse"], AnyCase] = "refuse"
    """What a refusing budget does with work that it cannot price: an unknown model, or a batch."""
    retention_days: int | None = Field(None, ge=1)
    """Erase older text, and the names of conversations, projects and end users. The spend stays."""
    text_retention_days: int | None = Field(None, ge=1)
    """Erase only older text: checkpoints, summaries, titles, error messages, transcripts and briefs."""
    titles: bool = True
    """Store the user's first words in each conversation as its title."""
    transcripts: bool = False
    """Keep each conversation's messages in the data folder, for `analyze`, `handoff` and `export`."""

    # Events
    context_warning_at: Share = 0.7
    """The share of the window at which a conversation's own history reaches the warning level."""
    context_critical_at: Share = 0.9
    """The share of the window at which it reaches the critical level."""
    handoff_on_critical: bool = False
    """Write a handoff brief into the data folder when a conversation reaches the critical level."""
    loop_repeats: int = Field(4, ge=0, le=100)
    """Raise the event `loop` when an agent repeats the same steps to no effect so often. 0 turns it off."""
    spend_rate_usd: Usd | None = None
    """Raise the event `spend_rate` when all calls together spend this much within `spend_rate_seconds`."""
    spend_rate_seconds: Seconds = Field(600, ge=1, le=31 * 86_400)
    """The stretch of time for `spend_rate_usd`, and the least time between two of its events."""
    webhook_url: Url | None = Field(None, repr=False)
    """Events are posted here as JSON, with a line of `text` that chat tools show."""
    webhook_events: EventKinds = ()
    """The kinds of event to post, such as `["budget_warning", "budget_reached"]`. Unset: all."""

    # Access
    admin_token: str | None = Field(None, min_length=8, repr=False)
    """A token that the dashboard, API and metrics all need. Unset, Pleat makes one that guards only text."""
    client_keys: dict[str, Annotated[str, Field(min_length=8)]] = Field({}, repr=False)
    """Pleat's own keys, by the name that reports and budgets use. If there are any, every call needs one."""
    open_routes: Names = ()
    """Patterns of further routes that a key which Pleat holds may serve, such as `"GET /files"`."""
    caller_header: str | None = None
    """A header that names the caller where tokens rotate. Only for a header that clients cannot forge."""
    caller_identity: str | None = None
    """Count all calls as this one caller. For a single user whose token rotates."""
    login_identity: str | None = None
    """One caller for all calls on subscription or Google logins. Unset: `login-USER`, on loopback only."""

    # Limits
    max_body_bytes: Bytes = 128 * 2**20
    """The largest request that Pleat reads, before and after decompression. Uploads are not limited."""
    max_nesting: int = Field(200, ge=8, le=400)
    """The deepest JSON nesting of a request that Pleat reads."""
    max_messages: int = Field(200_000, ge=1)
    """The most messages in one request."""
    max_header_bytes: Bytes = 64 * 2**10
    """The most bytes of headers in one request."""
    max_inflight_bytes: Bytes = 2**30
    """The most request bytes that one process holds at once."""
    cache_bytes: Bytes = 160 * 2**20
    """The most memory in which a process remembers messages and checkpoints. About 1 kB a live message."""
    client_timeout_seconds: Seconds = 120
    """How long a client may take to send a request's headers, and again its body."""

    models: dict[str, ModelSettings] = {}
    upstreams: dict[str, NamedUpstream] = {}
    budgets: dict[str, Budget] = {}

    @property
    def buys_summaries(self) -> bool:
        return self.summarizer.lower() != "none"

    @property
    def shares_traffic(self) -> bool:
        """Whether a client's next call may reach another process."""
        return self.workers > 1 or bool(self.database)

    def tables_for(self, model: str, upstream_name: str = "") -> dict[str, ModelSettings]:
        """The tables that apply to a model, by their headings. The first to have a setting gives it."""
        tables: dict[str, ModelSettings] = {}
        if upstream := self.upstreams.get(upstream_name):
            name = f"upstreams.{upstream_name}"
            tables |= _matching(upstream.models, model, f"{name}.models")
            tables[f"[{name}]"] = ModelSettings.model_construct(context_window=upstream.context_window)
        return tables | _matching(self.models, model, "models")

    def for_model(self, model: str, upstream_name: str = "") -> ModelSettings:
        """What applies to one model: its tables, and then the general settings."""
        chosen = {name: getattr(self, name) for name in ("context_window", "threshold", "one_slot")}
        for table in reversed(self.tables_for(model, upstream_name).values()):
            # A price is taken whole, so that two tables' prices never mix.
            priced = table.input_usd_per_mtok is not None or table.price_as is not None
            chosen |= {k: v for k, v in table if v is not None or (priced and k.endswith("_mtok"))}
        return ModelSettings.model_construct(None, **chosen)


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), pattern.lower())


def _matching(tables: dict[str, ModelSettings], model: str, name: str) -> dict[str, ModelSettings]:
    return {f'[{name}."{pattern}"]': table for pattern, table in tables.items() if matches(model, pattern)}
