"""A worker's /metrics. They are read from the engine's totals at each scrape, so steps pay nothing for them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.core.host.network import listen
from baton.core.metrics import LATENCY_BUCKETS
from baton.worker.step_loop import StepLoop

_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens that were computed here.",
    "prompt_tokens_loaded": "Prompt tokens whose KV came from another worker or the store.",
    "generated_tokens": "Tokens sampled here.",
    "prefix_cache_queries": "Tokens that were looked for in the pool.",
    "prefix_cache_hits": "Tokens that were found in the pool.",
    "kv_bytes_loaded": "Bytes of KV from the store.",
    "kv_bytes_pulled": "Bytes of KV from other workers.",
    "kv_bytes_saved": "Bytes of KV that the store took.",
    "kv_load_failures": "Loads that fell short.",
    "kv_save_failures": "Saves that failed or were dropped.",
}


class WorkerMetrics(Collector):
    def __init__(self, host: str, port: int, model_name: str) -> None:
        listen(host, port, "--http-port").close()
        self._registry, self._model_name = CollectorRegistry(), model_name
        self.port: int = start_http_server(port, host, self._registry)[0].server_port
        self.queue_time = Histogram(
            "baton_request_queue_time_seconds",
            "From a leg's arrival to its first step.",
            ["model_name"],
            buckets=LATENCY_BUCKETS,
            registry=self._registry,
        ).labels(model_name)

    def watch(self, loop: StepLoop) -> None:
        self._loop = loop
        self._registry.register(self)

    def collect(self) -> Iterator[Metric]:
        for metric in self._read():
            metric.samples = [
                each._replace(labels={"model_name": self._model_name, **each.labels}) for each in metric.samples
            ]
            yield metric

    def _read(self) -> Iterator[Metric]:
        stats = self._loop.stats
        for name, meaning, value in [
            ("num_requests_running", "Requests that hold blocks.", stats.running),
            ("num_requests_waiting", "Requests in the queue.", stats.waiting),
            (
                "kv_cache_usage_perc",
                "The share of the pool in use, from 0 to 1.",
                stats.kv_blocks_used / stats.kv_blocks_total,
            ),
            ("step_age_seconds", "How long the present step has run.", self._loop.step_seconds),
            ("kernel_fallbacks", "GPU kernels that failed their check.", stats.kernel_fallbacks),
            ("unreachable_peers", "Workers from which it has stopped pulling KV for now.", len(stats.unreachable)),
            ("store_failing", "1 while the store is left alone.", stats.store_failing),
        ]:
            yield GaugeMetricFamily(f"baton_{name}", meaning, value)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"baton_{name}", meaning, getattr(stats, name))
        for name, meaning, value in [
            ("drafts", "Times that a step checked a request's drafts.", stats.drafts),
            ("draft_tokens", "Draft tokens that were checked.", stats.draft_tokens),
            ("accepted_tokens", "Draft tokens that were accepted.", stats.accepted_draft_tokens),
        ]:
            yield CounterMetricFamily(f"baton_spec_decode_num_{name}", meaning, value)
        yield CounterMetricFamily("baton_num_preemptions", "Requests that lost their blocks.", stats.preemptions)
        recomputed = CounterMetricFamily("baton_recomputed_tokens", "Tokens computed again.", labels=["cause"])
        recomputed.add_metric(["preemption"], stats.recomputed_after_preemption)
        recomputed.add_metric(["failed_load"], stats.recomputed_after_failed_load)
        recomputed.add_metric(["missing"], stats.recomputed_as_missing)
        yield recomputed
