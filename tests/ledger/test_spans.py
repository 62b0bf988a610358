"""A call in a service's own tooling: its ids in the row, and its span at a collector."""

import asyncio

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.histories import agent_run, user
from tests.support.proxy import eventually

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


class Collector:
    def __init__(self):
        self.bodies, self.may_answer = [], asyncio.Event()

    async def take(self, request):
        self.bodies.append(await request.read())
        await self.may_answer.wait()
        return web.Response(content_type="application/x-protobuf")

    def spans(self):
        sent = (
            found
            for body in self.bodies
            for found in ExportTraceServiceRequest.FromString(body).resource_spans
        )
        return [span for resource in sent for scope in resource.scope_spans for span in scope.spans]


@pytest.fixture
async def collector(aiohttp_server, monkeypatch):
    app, made = web.Application(), Collector()
    app.router.add_post("/v1/traces", made.take)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str((await aiohttp_server(app)).make_url("")))
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    yield made
    made.may_answer.set()


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


@pytest.mark.parametrize(
    ("header", "trace_id"),
    [
        (TRACED["traceparent"], TRACE),
        (f"01-{TRACE}-{PARENT}-00-more", TRACE),
        (f"00-{'0' * 32}-{PARENT}-01", ""),
        ("=cmd()", ""),
    ],
)
async def test_a_row_has_the_trace_and_the_providers_id(start_proxy, provider, header, trace_id):
    proxy = await start_proxy(threshold=4000, summary_wait_seconds=60)
    reply = await proxy.chat(agent_run(20), {"traceparent": header})
    rows = {row.purpose: (row.trace_id, row.provider_request_id) for row in proxy.rows()}
    assert rows == {
        "client": (trace_id, reply.headers["x-request-id"]),
        "summary": (trace_id, f"req_{provider.summaries[0].number}"),
    }
    assert provider.calls[0].headers["traceparent"] == header


async def test_each_call_is_a_span_under_the_clients_with_no_text(start_proxy, collector):
    collector.may_answer.set()
    proxy = await start_proxy(threshold=4000, summary_wait_seconds=60)
    await proxy.chat(agent_run(20, task="Mend the marmalade."), TRACED, user="marmalade-fan")
    await proxy.chat([{"role": "marmalade"}], TRACED)
    await proxy.chat([user("Not sampled.")], {"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await proxy.stop()
    spans, rows = collector.spans(), {row.id: row for row in proxy.rows()}
    assert len(spans) == len(rows) - 1 == 3 and b"marmalade" not in b"".join(collector.bodies)
    assert b"service.name\x12\x07\n\x05pleat" in collector.bodies[0]
    for span in spans:
        found = attributes(span)
        row = rows[found["pleat.call_id"]]
        assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat gpt-4o", TRACE, PARENT)
        assert span.end_time_unix_nano - span.start_time_unix_nano == row.latency_ms * 10**6
        assert (found["gen_ai.usage.input_tokens"], found["pleat.purpose"]) == (row.input_tokens, row.purpose)
        assert found["pleat.cost_usd"] == pytest.approx(row.cost_nanos / 10**9)
        assert (span.status.code == span.status.STATUS_CODE_ERROR) == (row.outcome == "error")
    assert [attributes(span).get("error.type") for span in spans] == [None, None, "validation"]


async def test_calls_go_on_and_pleat_stops_while_the_collector_hangs(start_proxy, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4")
    proxy = await start_proxy()
    await proxy.chat([user("Hi")], TRACED)
    await eventually(lambda: collector.bodies)
    for number in range(30):
        assert (await proxy.chat([user(f"Call {number}")], TRACED)).status == 200
    await proxy.stop()
    assert (len(proxy.rows()), len(collector.bodies)) == (31, 1)


async def test_an_exporter_that_is_not_installed_is_named_and_fails_no_call(start_proxy, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    proxy = await start_proxy()
    assert (await proxy.chat([user("Hi")])).status == 200
    assert "zipkin" in proxy.logged("no spans are exported")[0]["cause"]
