"""The reader for routes that no format claims, which goes by each reply's own shape."""

from collections.abc import Sequence

from proxy.jsonio import JsonObject, as_count, as_object, as_text
from proxy.wire.formats.chat import Chat
from proxy.wire.formats.gemini import GEMINI
from proxy.wire.formats.messages import MESSAGES
from proxy.wire.formats.openai import openai_reply
from proxy.wire.formats.responses import RESPONSES
from proxy.wire.framing import EVENT_STREAM, Framing, ServerSentEvents
from proxy.wire.reply import Reply, Usage

# Their usage is a running total, and they are billed for their time as well.
_SESSIONS = ("session", "agent.session")
_RUNS = ("thread.run", "dream", "batch")


class _AnyEvents(ServerSentEvents):
    """Server-sent events, or AWS's frames where the reply says so."""

    def of_reply(self, content_type: str, body: bytes = b"", *, asked: bool = False) -> Framing | None:
        if EVENT_STREAM.is_stream(content_type, body):
            return EVENT_STREAM
        return super().of_reply(content_type, body, asked=asked)


class Unclaimed(Chat):
    """Reads replies only. Its errors have the shape of Chat's."""

    name = "other"
    framing = _AnyEvents()

    def read_reply(self, whole: JsonObject) -> Reply:
        reply = read_by_shape(whole)
        if kind_of(whole) in _SESSIONS:
            reply.usage = None  # it is booked when the session is fetched
        return reply

    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        kinds = {as_text(event.get("type")).partition(".")[0] for event in events}
        if "message_start" in kinds:
            return MESSAGES.read_events(events)
        if "response" in kinds:
            return RESPONSES.read_events(events)
        if any("usageMetadata" in event for event in events):
            return GEMINI.read_events(events)
        wholes = [as_object(event.get("interaction")) or event for event in events]
        # A run's steps have usage too, which the run's own includes.
        runs = [whole for whole in wholes if kind_of(whole) in _RUNS]
        reply = super().read_events(runs[-1:] or wholes)
        if jobs := runs or [whole for whole in wholes if kind_of(whole) == "interaction"]:
            last = read_by_shape(jobs[-1])
            reply.job, reply.usage = last.job, last.usage
        if counts := as_object(events[-1].get("amazon-bedrock-invocationMetrics") if events else None):
            tokens = [as_count(counts.get(f"{kind}TokenCount")) for kind in ("input", "output")]
            reply.usage = reply.usage or Usage(tokens[0], output_tokens=tokens[1])
        reply.closed |= bool(reply.usage or runs)
        return reply


UNCLAIMED = Unclaimed()


def read_by_shape(whole: JsonObject) -> Reply:
    """Read a reply, or a job as a later request shows it."""
    kind = kind_of(whole)
    if kind == "message":
        return MESSAGES.read_reply(whole)
    if kind == "response":
        return RESPONSES.read_reply(whole)
    if "promptTokenCount" in as_object(whole.get("usageMetadata")):
        return GEMINI.read_reply(whole)
    reply = openai_reply(whole, as_object(whole.get("usage") or whole.get("meta")))
    reply.model, reply.error = _model(whole), UNCLAIMED.error_in(whole)
    if "prompt_eval_count" in whole:  # Ollama's own routes
        reply.usage = Usage(
            as_count(whole["prompt_eval_count"]), output_tokens=as_count(whole.get("eval_count"))
        )
    if reply.usage and kind in (*_RUNS, *_SESSIONS):
        reply.usage.requests = as_count(as_object(whole.get("request_counts")).get("completed"))
        reply.usage = reply.usage if reply.usage.input_tokens else None  # zeros, until the work is done
    if kind == "batch":
        reply.service_tier = "batch"
    if kind in _SESSIONS:
        reply.cost_omits = ("session_time",)
    if whole.get("svg_usage"):
        reply.extras = (openai_reply(svg := as_object(whole["svg_usage"]), svg),)
    if not reply.usage or is_job(whole):
        reply.job = bare_id(whole.get("id") or whole.get("name"))
    return reply


def is_job(whole: JsonObject) -> bool:
    """Whether this is work that can outlast the call that began it."""
    kind = kind_of(whole)
    return kind in (*_RUNS, *_SESSIONS, "interaction") or (
        kind == "response" and whole.get("background") is True
    )


def kind_of(whole: JsonObject) -> str:
    if "total_input_tokens" in as_object(whole.get("usage")):
        return "interaction"
    return as_text(whole.get("object") or whole.get("type"))


def _model(whole: JsonObject) -> str:
    model = whole.get("model") or as_object(whole.get("agent")).get("model")
    return as_text(model) or as_text(as_object(model).get("id"))


def bare_id(name: object) -> str:
    """An id, without the URL or the collection that Google puts before it."""
    return as_text(name).rpartition("/")[2]
