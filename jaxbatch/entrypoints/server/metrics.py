"""What /metrics reports: the engine's counters, and the server's own."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxbatch.entrypoints.server.monitor import Monitor
from jaxbatch.llm import LLM

_GAUGES = {"pages_in_use", "host_pages_in_use", "num_pages", "micro_batches"}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)


class Metrics(Collector):
    def __init__(self, llm: LLM, monitor: Monitor) -> None:
        self._llm, self._monitor = llm, monitor
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(
            "jaxbatch_responses", "Responses", ["route", "status"], registry=registry
        )
        self.prompt_tokens = Counter("jaxbatch_prompt_tokens", "Prompt tokens", registry=registry)
        self.first_token = Histogram(
            "jaxbatch_time_to_first_token_seconds",
            "From a request's arrival to the first token of each prompt",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "jaxbatch_request_duration_seconds",
            "From a request's arrival to the end of a good response",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        num_open = self._monitor.num_open  # first, so that at 0 the rest is final
        yield GaugeMetricFamily("jaxbatch_open_requests", "Prompts that run or wait", num_open)
        for name, value in self._llm.stats().items():
            family = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            yield family(f"jaxbatch_{name}", f"The engine's {name}", value)
