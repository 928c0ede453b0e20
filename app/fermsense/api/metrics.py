"""Prometheus metrics. Counters are summed over workers; gauges are computed at each scrape."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from fermsense.core.replies import PredictionResponse

LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

type GaugeValues = dict[tuple[str, ...], float | None]
"""A gauge's value for each tuple of label values. None omits that sample."""


class ServiceMetrics:
    """Records request and prediction counts. Each function in `collectors` is awaited at every scrape."""

    def __init__(self) -> None:
        self.collectors: list[Callable[[], Awaitable[Iterable[Metric]]]] = []
        worker_registry = CollectorRegistry()
        if MULTIPROCESS_DIRECTORY_VARIABLE in os.environ:
            self._exported_registry = CollectorRegistry()
            MultiProcessCollector(self._exported_registry)  # type: ignore[no-untyped-call]
        else:
            self._exported_registry = worker_registry
            ProcessCollector(registry=worker_registry)
        latency = Histogram(
            "fermsense_request_seconds",
            "Request latency.",
            ["route", "status"],
            buckets=LATENCY_BUCKETS_S,
            registry=worker_registry,
        )
        estimates = Counter(
            "fermsense_estimates", "Estimates computed.", ["model", "target", "quality"], registry=worker_registry
        )
        # `labels` validates its arguments and takes a lock on every call.
        self._get_latency_histogram = cache(latency.labels)
        self._get_estimate_counter = cache(estimates.labels)

    def observe_request(self, route: str, status: int, duration_s: float) -> None:
        self._get_latency_histogram(route, status).observe(duration_s)

    def count_predictions(self, predictions: Sequence[PredictionResponse]) -> None:
        for prediction in predictions:
            for target, estimate in prediction["estimates"].items():
                self._get_estimate_counter(prediction["model"], target, estimate["quality"]).inc()

    async def render_metrics(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        metrics = [metric for collect_metrics in self.collectors for metric in await collect_metrics()]
        return generate_latest(self._exported_registry) + generate_latest(_StaticCollector(metrics))


@dataclass
class _StaticCollector:
    """Adapts already computed metrics to the synchronous interface of `generate_latest`."""

    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def build_gauge(name: str, description: str, label_names: Sequence[str], values: GaugeValues) -> Metric:
    """Return the gauge `fermsense_{name}`."""
    gauge = GaugeMetricFamily(f"fermsense_{name}", description, labels=label_names)
    for label_values, value in values.items():
        if value is not None:
            gauge.add_metric(label_values, value)
    return gauge
