"""What /metrics reports. Each server has a registry of its own."""

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from treadle.engine.engine import Load

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, load: Load, cache_bytes: int) -> None:
        self.load = load
        """As the engine's thread last saw it."""
        self._cache_bytes = cache_bytes
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"treadle_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"treadle_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("http_responses", "Responses that were begun.", "route", "status")
        self.answers = counter("answers", "Answers that have ended.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were accepted.")
        self.generated_tokens = counter("generated_tokens", "Tokens in answers.")
        self.first_token = histogram("first_token", "From a request's arrival to its first token.")
        self.request = histogram("request", "From a request's arrival to its last token.")
        self.step = histogram("step", "One step of the engine, which is the time between a stream's tokens.")
        for reason in ("stop", "length", "tool_calls", "cancelled", "error"):
            self.answers.labels(reason)

    def collect(self) -> list[Metric]:
        load = self.load
        return [
            GaugeMetricFamily("treadle_running", "Answers in the batch.", load.running),
            GaugeMetricFamily("treadle_waiting", "Answers in the queue.", load.waiting),
            GaugeMetricFamily("treadle_cache_bytes", "The cache's budget.", self._cache_bytes),
            GaugeMetricFamily("treadle_cache_pages", "Pages in the cache.", load.blocks),
            GaugeMetricFamily("treadle_cache_free_pages", "Pages that no answer holds.", load.free_blocks),
            CounterMetricFamily("treadle_preemptions", "Times that an answer gave up its pages.", load.preemptions),
            CounterMetricFamily("treadle_reused_tokens", "Tokens that were found in the cache.", load.reused_tokens),
        ]

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
