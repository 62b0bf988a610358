"""The routes that no format claims: which may cost money, and the objects and jobs that they make."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from proxy import jsonio
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.wire.formats.unclaimed import bare_id, is_job, read_by_shape
from proxy.wire.reply import Reply, Usage
from proxy.wire.request import model_named_in

_READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "DELETE"})
_FREE_ACTIONS = (
    *("cancel", "pause", "stop", "archive", "hangup", "reject", "ack", "heartbeat", "validate"),
    *("count[_-]tokens", "input_tokens", "countTokens", "computeTokens", "(?:de)?tokenize", "apply-template"),
    *("fetchPredictOperation", "moderations"),
)
# These keep things, or manage the account. No model runs anywhere below them.
_FREE_ROOTS = (
    *("files", "uploads", "assistants", "skills", "vaults", "credentials", "memory_stores", "user_profiles"),
    *("organizations?", "projects/[^/]+/(?:groups|roles|users)", "compliance", "tunnels", "oauth"),
    *("webhooks", "webhook_endpoints", "conversations", "threads(?!.*/runs)"),
    *("api/(?:event_logging|eval|oauth|show|pull)", "analytics-events"),  # agents' telemetry, and Ollama's
)
_FREE = re.compile(
    rf"[/:](?:{'|'.join(_FREE_ACTIONS)})/?$"
    rf"|^(?:/openai|/upload)?(?:/v1[a-z\d]*)?/(?:{'|'.join(_FREE_ROOTS)})(?:[/:]|$)"
)
_FORM_MODEL = re.compile(rb'name="?model"?\r\n(?:[^\r\n]{1,100}\r\n){0,2}\r\n([^\r\n]{1,200})\r\n')
_REPLY_LIMIT = re.compile(rb'"max_?(?:output_?|completion_|new_)?tokens"\s*:\s*(\d{1,9})', re.IGNORECASE)
_CHOICES = re.compile(rb'"(?:n|best_of|sampleCount)"\s*:\s*(\d{1,6})')

_BASE = r"(?:/openai(?:/deployments/[^/]+)?|/anthropic|/api|/upload|/download)?(?:/v\d[a-z\d]*)?"
_ON_VERTEX = r"(?:/projects/[^/]+/locations/[^/]+)?(?:/publishers/[^/]+)?"
_MODEL_CALL = re.compile(
    rf"POST {_BASE}(?:/openai)?/(?:chat/completions|completions|embeddings|moderations|rerank|(?:de)?tokenize"
    r"|images/\w+|audio/(?:speech|transcriptions|translations)|chat|generate|embed)"
    rf"|POST {_BASE}{_ON_VERTEX}/models/[^/]+:\w+"
    r"|POST /model/.+/(?:invoke|converse|count-tokens)[\w-]*"
    rf"|(?:GET|HEAD) {_BASE}(?:/openai)?/models(?:/.+)?"
)
_OBJECT = re.compile(
    rf"{_BASE}/(?:files|uploads|responses|conversations|(?:messages/)?batches|vector_stores|containers"
    r"|videos|threads|assistants|cachedContents|interactions)(?:/(?P<id>[^/:]+)(?:[/:].*)?)?"
)
_MAKING_ACTION = re.compile(r"/uploads/[^/]+/complete/?$|/remix/?$|:(?:batchGenerateContent|asyncBatch\w+)$")
_BATCH = re.compile(r"/batches/[^/]+/?$")
_END_USER = re.compile(rb'"(?:user|safety_identifier)"\s*+:\s*+("(?:[^"\\]|\\.){1,1000}+")')
_REFERENCE = re.compile(
    rb'"(?:(?:input_)?file_ids?|file_?[uU]ri|vector_store_ids|previous_(?:response|message|interaction)_id'
    rb'|conversation|container|assistant_id|cached_?[cC]ontent)"\s*+:\s*+(?:\{\s*+"id"\s*+:\s*+)?'
    rb'("[^"]*+"|\[[^\[\]]*+\])'
)
_STRING = re.compile(rb'"([^"]*+)"')
_ESCAPED_ASCII = re.compile(rb"\\u00(2[dDfF]|3[0-9]|[46][0-9a-fA-F]|[57][0-9aA]|5[fF])")

_RESULTS = re.compile(r"/(?:batches|files)/([^/:]+)(?:/results|/content|:download)/?$")
_JOBS = re.compile(r"/(?:batches|responses|runs|interactions|sessions|dreams)(?:/[^/]+(?:/cancel)?)?/?$")
_NO_OBJECT = re.compile(rb"\s*+[^{]")
_MOST_BYTES = 2**26  # of one line, or of a body that must be read whole


def may_cost(method: str, path: str, body_start: bytes = b"") -> bool:
    """Whether a request can start billed work. The path is without Pleat's prefixes."""
    if method in _READING_METHODS or _FREE.search(path):
        return False
    return not (path.endswith("/events") and _only_interrupts(body_start))


def model_in_body(start: bytes, content_type: str) -> str:
    """The model that the start of a JSON body or of a form names."""
    if "multipart" not in content_type:
        return model_named_in(start)
    found = _FORM_MODEL.search(start)
    return found[1].decode(errors="replace") if found else ""


def end_users_in_body(start: bytes) -> list[str]:
    """The end users that the start of a JSON body of any format names."""
    try:
        return [as_text(jsonio.loads(found)) for found in _END_USER.findall(start)[:1]]
    except ValueError:
        return []


def reply_size_in_body(start: bytes) -> tuple[int, int]:
    """The reply limit (0 for none) and the number of replies that a JSON body of any format asks for."""
    limits, choices = ([int(found) for found in kind.findall(start)] for kind in (_REPLY_LIMIT, _CHOICES))
    return max(limits, default=0), max([1, *choices])


def _only_interrupts(body: bytes) -> bool:
    """Whether these events for a hosted agent's session do nothing but stop it."""
    try:
        events = as_list(as_object(jsonio.loads(body)).get("events"))
    except ValueError:
        return False
    kinds = [as_text(as_object(event).get("type")) for event in events]
    return bool(kinds) and all(kind.endswith((".interrupt", ".cancel")) for kind in kinds)


def is_model_call(method: str, path: str) -> bool:
    """Whether a route that no format claims runs a model, or lists the models."""
    return _MODEL_CALL.fullmatch(f"{method} {path.rstrip('/')}") is not None


def object_in_path(path: str) -> str | None:
    """The id of the object that a path is about. Empty for a collection, and None for any other path."""
    found = _OBJECT.fullmatch(path.rstrip("/"))
    return (found["id"] or "") if found else None


def makes_objects(method: str, path: str) -> bool:
    """Whether the reply on a route can name objects that are new: it makes one, or shows a batch's files."""
    makes_one = method == "POST" and (object_in_path(path) == "" or _MAKING_ACTION.search(path) is not None)
    return makes_one or _BATCH.search(path) is not None


def objects_in_body(body: bytes) -> set[str]:
    """The ids of the objects that a JSON body refers to."""
    plain = _ESCAPED_ASCII.sub(lambda found: bytes.fromhex(found[1].decode()), body)
    values = (value for found in _REFERENCE.findall(plain) for value in _STRING.findall(found))
    return {bare_id(value.decode(errors="replace")) for value in values}


def objects_in_reply(body: bytes) -> list[str]:
    """The ids of the object that a reply shows, and of the files that it has produced."""
    try:
        whole = as_object(jsonio.loads(body))
    except ValueError:
        return []
    # A name is an id only at Google, where there is no other. Elsewhere the client chooses it.
    made = [whole, as_object(whole.get("file"))]
    ids = [item.get("id") or item.get("name") for item in made]
    ids += [whole.get("output_file_id"), whole.get("error_file_id")]
    ids.append(as_object(whole.get("response")).get("responsesFile"))
    return list(filter(None, map(bare_id, ids)))


@dataclass(frozen=True, slots=True)
class Job:
    """Work that outlasts the call that began it, with all that it has used so far."""

    id: str
    work: tuple[Reply, ...] = ()
    """One for each model."""
    former_id: str = ""
    """A batch goes by the id of its file of results once it has one, since that file does not name it."""
    listed: bool = False
    """It was seen in a list, which may hold work that never passed through Pleat."""


def shows_jobs(path: str) -> bool:
    return bool(_RESULTS.search(path) or _JOBS.search(path))


class JobTap:
    """An observer of one reply on its way to the client, on a path that `shows_jobs`."""

    def __init__(self, path: str, content_type: str) -> None:
        found = _RESULTS.search(path)
        self._results_id = found[1] if found else ""
        self._by_lines = bool(found) or "event-stream" in content_type
        self._unread, self._ignoring = bytearray(), False
        self._by_model: dict[str, Reply] = {}
        self._streamed: list[Job] = []

    def feed(self, chunk: bytes) -> None:
        if self._ignoring:
            return
        self._unread += chunk
        other_file = self._results_id and _NO_OBJECT.match(self._unread)
        if other_file or len(self._unread) > _MOST_BYTES:
            self._unread, self._ignoring = bytearray(), True
        elif self._by_lines and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._read_line(line)

    @property
    def whole_body(self) -> bytes:
        """The reply, if it is one JSON value."""
        return b"" if self._by_lines else bytes(self._unread)

    def jobs(self) -> list[Job]:
        """What has been seen. Call it once, at the end."""
        if not self._by_lines:
            return _jobs_in(_parsed(self._unread))
        self._read_line(self._unread)
        return [Job(self._results_id, tuple(self._by_model.values()))] if self._by_model else self._streamed

    def _read_line(self, line: bytearray) -> None:
        if b'"usage' not in line:
            return
        whole = _parsed(line.removeprefix(b"data:"))
        if not self._results_id:
            inner = as_object(whole.get("response") or whole.get("interaction"))
            self._streamed = _jobs_in(inner) or self._streamed
        elif whole.keys() & {"custom_id", "key"}:
            _add_results(self._by_model, [whole])


def _parsed(data: bytearray) -> JsonObject:
    with contextlib.suppress(ValueError):
        return as_object(jsonio.loads(bytes(data)))
    return {}


def _jobs_in(whole: JsonObject) -> list[Job]:
    listed = (_job(as_object(entry)) for entry in as_list(whole.get("data") or whole.get("operations")))
    return [job] if (job := _job(whole)) else [replace(job, listed=True) for job in listed if job]


def _job(whole: JsonObject) -> Job | None:
    if as_text(whole.get("name")).startswith("batches/"):
        return _gemini_batch(whole)
    if not (is_job(whole) and (own_id := bare_id(whole.get("id")))):
        return None
    work, results_id = tuple(_with_extras(read_by_shape(whole))), bare_id(whole.get("output_file_id"))
    if results_id:
        return Job(results_id, work, own_id)
    return Job(own_id, work) if work else None


def _gemini_batch(whole: JsonObject) -> Job | None:
    output = as_object(as_object(whole.get("metadata")).get("output") or whole.get("response"))
    if results_id := bare_id(output.get("responsesFile")):
        return Job(results_id, (), bare_id(whole["name"]))
    by_model: dict[str, Reply] = {}
    inlined = as_list(as_object(output.get("inlinedResponses")).get("inlinedResponses"))
    _add_results(by_model, map(as_object, inlined))
    return Job(bare_id(whole["name"]), tuple(by_model.values())) if by_model else None


def _add_results(by_model: dict[str, Reply], results: Iterable[JsonObject]) -> None:
    """Add up the results of a batch's requests, as OpenAI, Anthropic or Google wraps them."""
    for result in results:
        outer = as_object(result.get("response") or result.get("result"))
        for work in _with_extras(
            read_by_shape(as_object(outer.get("body") or outer.get("message")) or outer)
        ):
            total = by_model.setdefault(
                work.model, Reply(work.model, service_tier="batch", region=work.region)
            )
            total.usage = (total.usage or Usage(requests=0)) + (work.usage or Usage(requests=0))
            total.cost_omits = tuple(dict.fromkeys(total.cost_omits + work.cost_omits))


def _with_extras(reply: Reply) -> Iterator[Reply]:
    return (work for work in (reply, *reply.extras) if work.usage)
