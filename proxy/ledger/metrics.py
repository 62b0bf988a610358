"""Prometheus metrics. Names follow the OpenTelemetry GenAI conventions where those have one."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric

from proxy.compaction import CheckpointRecord
from proxy.ledger.money import BudgetLevel
from proxy.store.records import CallRecord
from proxy.wire.reply import NANOS_PER_USD

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_MOST_MODELS = 50
_BATCH = 256
_LABELS = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model", "pleat_purpose")
_USAGE = "gen_ai_client_inference_usage_"
_TOTALS = {
    f"{_USAGE}input_tokens": ("Input tokens, cached ones included.", 1),
    f"{_USAGE}cache_read_input_tokens": ("Input tokens read from the cache.", 1),
    f"{_USAGE}cache_write_input_tokens": ("Input tokens written to the cache.", 1),
    f"{_USAGE}output_tokens": ("Output tokens, reasoning included.", 1),
    f"{_USAGE}reasoning_output_tokens": ("Reasoning tokens.", 1),
    "pleat_cost_usd": ("The cost of the calls that have a price.", NANOS_PER_USD),
    "pleat_saved_usd": ("Savings on the calls that were cheaper for compaction.", NANOS_PER_USD),
    "pleat_extra_usd": ("Summaries and cache rewrites. Net savings are saved less extra.", NANOS_PER_USD),
    "pleat_unpriced_calls": ("Calls whose cost is unknown, wholly or in part.", 1),
    "pleat_calls": ("Upstream calls, and calls that a budget refused.", 1),
}
_PROVIDERS = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "azure.com": "azure.ai.openai",
    "deepseek.com": "deepseek",
    "googleapis.com": "gcp.gemini",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "x.ai": "x_ai",
}
_CALL_BUCKETS = (0.08, 0.32, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92, 327.68)
_ADDED_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self, base_urls: Mapping[str, str]) -> None:
        self._providers: dict[str, str] = {}
        self.name_providers(base_urls)
        registry = self._registry = CollectorRegistry()
        self._totals = [
            Counter(name, text, _LABELS, registry=registry) for name, (text, _) in _TOTALS.items()
        ]
        self._errors = Counter("pleat_errors", "Failed calls.", (*_LABELS, "error_type"), registry=registry)
        self._compactions = Counter("pleat_compactions", "Checkpoints made.", ("method",), registry=registry)
        self._duration = Histogram(
            "gen_ai_client_inference_duration_seconds",
            "Whole calls.",
            _LABELS,
            registry=registry,
            buckets=_CALL_BUCKETS,
        )
        self._added = Histogram(
            "pleat_added_latency_seconds",
            "Time in Pleat before forwarding.",
            registry=registry,
            buckets=_ADDED_BUCKETS,
        )
        self._models: set[str] = set()
        self._waiting: list[CallRecord] = []

    def name_providers(self, base_urls: Mapping[str, str]) -> None:
        self._providers |= {name: _provider_name(url) or name for name, url in base_urls.items()}

    def count_call(self, row: CallRecord) -> None:
        self._waiting.append(row)
        if len(self._waiting) >= _BATCH:
            self.tally()

    def count_checkpoint(self, record: CheckpointRecord) -> None:
        self._compactions.labels(record.method).inc()

    def tally(self) -> None:
        """Calls are added up in batches, which costs a fraction of a dozen counters for each."""
        groups: dict[tuple[str, ...], list[CallRecord]] = defaultdict(list)
        for row in self._waiting:
            groups[self._labels(row)].append(row)
        self._waiting = []
        for labels, rows in groups.items():
            sums = map(sum, zip(*map(_figures, rows), strict=True))
            for counter, (_, unit), total in zip(self._totals, _TOTALS.values(), sums, strict=True):
                counter.labels(*labels).inc(total / unit)
            duration = self._duration.labels(*labels)
            for row in rows:
                duration.observe(row.latency_ms / 1000)
                if row.purpose == "client":
                    self._added.observe(row.added_us / 1e6)
                if row.error_class:
                    self._errors.labels(*labels, row.error_class).inc()

    def render(self, levels: Sequence[BudgetLevel] = ()) -> bytes:
        self.tally()
        registry = self._registry
        if SHARED_FOLDER_VARIABLE in os.environ:
            multiprocess.MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
        return generate_latest(registry) + generate_latest(_BudgetGauges(levels))

    def _labels(self, row: CallRecord) -> tuple[str, ...]:
        # Made-up names can use up only half of the labels, since the rest need a model that has answered.
        if len(self._models) < (_MOST_MODELS if row.outcome == "ok" else _MOST_MODELS // 2):
            self._models.add(row.request_model)
        model = row.request_model if row.request_model in self._models else "other"
        return (*self.operation_and_provider(row), model, row.purpose)

    def operation_and_provider(self, row: CallRecord) -> tuple[str, str]:
        return "other" if row.api == "other" else "chat", self._providers.get(row.upstream, row.upstream)


class _BudgetGauges(NamedTuple):
    levels: Sequence[BudgetLevel]

    def collect(self) -> Iterator[Metric]:
        for name, text in (
            ("spent_usd", "Spend in the budget's period."),
            ("limit_usd", "The budget's cap."),
        ):
            gauge = GaugeMetricFamily(f"pleat_budget_{name}", text, labels=BudgetLevel._fields[:3])
            for level in self.levels:
                gauge.add_metric(level[:3], float(getattr(level, name)))
            yield gauge


def _provider_name(base_url: str) -> str | None:
    return _PROVIDERS.get(".".join((urlsplit(base_url).hostname or "").split(".")[-2:]))


def _figures(row: CallRecord) -> tuple[int, ...]:
    """In the order of _TOTALS."""
    return (
        row.input_tokens,
        row.cache_read_tokens,
        row.cache_write_tokens,
        row.output_tokens,
        row.reasoning_tokens,
        row.cost_nanos or 0,
        max(0, row.saved_nanos),
        max(0, -row.saved_nanos),
        row.is_unpriced,
        1,
    )
