"""Find the usage of a job in what a client fetches later: a batch, its results, a background response."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from proxy import jsonio
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.wire.formats.unclaimed import is_job, read_by_shape
from proxy.wire.objects import bare_id
from proxy.wire.reply import Reply, Usage

_RESULTS = re.compile(r"/(?:batches|files)/([^/:]+)(?:/results|/content|:download)/?$")
_JOBS = re.compile(r"/(?:batches|responses|runs|interactions|sessions|dreams)(?:/[^/]+(?:/cancel)?)?/?$")
_NO_OBJECT = re.compile(rb"\s*+[^{]")
_MOST_BYTES = 2**26  # of one line, or of a body that must be read whole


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
