"""An OpenTelemetry span for each call, by the GenAI conventions. It has figures and labels, and no text.

Importing this needs the extra `otel`. The SDK reads the standard variables, and exports in a thread.
"""

import os
import threading
from importlib.metadata import entry_points

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy import __version__
from proxy.store.records import CallRecord
from proxy.wire.reply import NANOS_PER_USD

_CLOSING_SECONDS = 2
_NANOS_PER_MS = 10**6


class Spans:
    """Makes the spans of calls that have ended. Raises LookupError if an exporter is not installed."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "pleat"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            exporter = entry_points(group="opentelemetry_traces_exporter")[_entry_point(name.strip())].load()
            self._provider.add_span_processor(BatchSpanProcessor(exporter()))
        self._tracer, self._propagator = (
            self._provider.get_tracer("pleat", __version__),
            TraceContextTextMapPropagator(),
        )

    def add(self, row: CallRecord, traceparent: str, ended_ns: int, operation: str, provider: str) -> None:
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": provider,
            "gen_ai.conversation.id": row.conversation,
            "gen_ai.request.model": row.request_model,
            "gen_ai.response.model": row.response_model,
            "gen_ai.usage.input_tokens": row.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": row.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": row.cache_write_tokens,
            "gen_ai.usage.output_tokens": row.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": row.reasoning_tokens,
            "error.type": row.error_class,
            "pleat.call_id": row.id,
            "pleat.purpose": row.purpose,
            "pleat.compaction": row.compaction,
            "pleat.tokens_original": row.tokens_original,
            "pleat.cost_usd": "" if row.cost_nanos is None else row.cost_nanos / NANOS_PER_USD,
        }
        span = self._tracer.start_span(
            f"{operation} {row.request_model}".strip(),
            self._propagator.extract({"traceparent": traceparent}),
            SpanKind.CLIENT,
            {name: value for name, value in attributes.items() if value != ""},  # type: ignore[misc]
            start_time=ended_ns - row.latency_ms * _NANOS_PER_MS,
        )
        if row.error_class:
            span.set_status(StatusCode.ERROR)
        span.end(ended_ns)

    def close(self) -> None:
        """Export what waits. The SDK would try a dead collector for half a minute."""
        (closing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        closing.join(_CLOSING_SECONDS)


def _entry_point(exporter: str) -> str:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    return exporter if exporter != "otlp" else "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
