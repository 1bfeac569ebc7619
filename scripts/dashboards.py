"""Write the Grafana dashboards into the folder that is given."""

import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DynamicConfigValue,
    VariableOption,
    VariableRefresh,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def series(name, *labels):
    """The stores, and the router's own workings, belong to no model."""
    model = [] if name.startswith(("kvstore_", "control_")) else ['model_name=~"$model"']
    return "baton_{}{{{}}}".format(name, ", ".join(['job="$job"', *model, *labels]))


def rate(name, by=""):
    return f"sum{f' by ({by}) ' if by else ''}(rate({series(name)}[$__rate_interval]))"


def for_each_model(queries):
    return {f"{legend}, {{{{model_name}}}}": query for legend, query in queries.items()}


def percentiles(name):
    buckets = rate(f"{name}_bucket", "model_name, le")
    return for_each_model({f"p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 90, 99)})


def mean(name):
    return for_each_model({"mean": f"{rate(f'{name}_sum', 'model_name')} / {rate(f'{name}_count', 'model_name')}"})


def target(latency):
    labels = f'latency="{latency}"'
    return for_each_model({"target": f"max by (model_name) ({series('latency_target_seconds', labels)})"})


def by_role(name):
    """Every router reports the same workers."""
    return f"max by (model_name, role) ({series(name)})"


def ready(role):
    labels = f'role="{role}"'
    return f"max by (model_name) ({series('workers_ready', labels)})"


def each(name):
    return {"{{instance}}": f"sum by (instance) ({series(name)})"}


# By dashboard and row: each panel's title, its unit, and its queries by their legends.
DASHBOARDS = {
    "service": {
        "Latency against the targets": [
            (
                "Time to first token (the target is for p90)",
                "s",
                percentiles("time_to_first_token_seconds") | target("ttft"),
            ),
            (
                "Time between tokens (the target is for the mean)",
                "s",
                mean("inter_token_latency_seconds") | percentiles("inter_token_latency_seconds") | target("tpot"),
            ),
            (
                "Each answer's time per output token",
                "s",
                percentiles("request_time_per_output_token_seconds") | target("tpot"),
            ),
        ],
        "Requests": [
            ("Prompt length, in tokens", "short", percentiles("request_prompt_tokens")),
            ("Answer length, in tokens", "short", percentiles("request_generation_tokens")),
            ("Whole requests", "s", percentiles("e2e_request_latency_seconds")),
        ],
        "Traffic": [
            ("Finished choices", "reqps", {"{{finished_reason}}": rate("request_success_total", "finished_reason")}),
            (
                "Tokens a second",
                "short",
                {
                    "prompt": rate("prompt_tokens_total"),
                    "prompt, cached": rate("prompt_tokens_cached_total"),
                    "generated": rate("generation_tokens_total"),
                },
            ),
            ("Choices in progress", "short", each("choices_in_progress")),
        ],
        "Resumes and errors": [
            ("Resumes", "ops", {"{{cause}}": rate("resumes_total", "cause")}),
            ("Failed requests", "reqps", {"{{status}}": rate("request_failure_total", "status")}),
            ("Failing control", "bool", {"{{part}}": f"max by (part) ({series('control_failing')})"}),
        ],
    },
    "capacity": {
        "The ratio, and why it moved": [
            (
                "Prefill workers for each decode worker",
                "short",
                {"{{model_name}}": f"{ready('prefill')} / {ready('decode')}"},
            ),
            (
                "Workers",
                "short",
                for_each_model(
                    {
                        "{{role}} ready": by_role("workers_ready"),
                        "{{role}} wanted": by_role("autoscaler_wanted_workers"),
                        "{{role}} needed": by_role("autoscaler_needed_workers"),
                    }
                ),
            ),
            ("Decisions a minute", "short", {"{{reason}}": f"60 * {rate('autoscaler_decisions_total', 'reason')}"}),
            ("Running requests", "short", each("num_requests_running")),
            ("Waiting requests", "short", each("num_requests_waiting")),
            ("Time in a worker's queue", "s", percentiles("request_queue_time_seconds")),
        ],
        "KV and handoff": [
            ("KV pool in use", "percentunit", each("kv_cache_usage_perc")),
            (
                "Where prompts' KV comes from, in tokens a second",
                "short",
                {
                    "the pool": rate("prefix_cache_hits_total"),
                    "a peer or the store": rate("prompt_tokens_loaded_total"),
                    "computed": rate("prompt_tokens_computed_total"),
                },
            ),
            ("Recomputed tokens a second", "short", {"{{cause}}": rate("recomputed_tokens_total", "cause")}),
            ("Legs", "ops", {"{{kind}} on {{role}}": rate("legs_total", "role, kind")}),
            ("Handoff time", "s", percentiles("handoff_time_seconds")),
            ("Prompts not handed off", "ops", {"{{reason}}": rate("prompts_not_handed_off_total", "reason")}),
            ("KV traffic", "Bps", {way: rate(f"kv_bytes_{way}_total") for way in ("pulled", "loaded", "saved")}),
            (
                "Failed transfers",
                "ops",
                {"loads": rate("kv_load_failures_total"), "saves": rate("kv_save_failures_total")},
            ),
            (
                "kvstore memory in use",
                "percentunit",
                {"{{instance}}": f"{series('kvstore_memory_bytes')} / {series('kvstore_memory_limit_bytes')}"},
            ),
            ("kvstore evictions", "ops", {"{{instance}}": rate("kvstore_evicted_blocks_total", "instance")}),
        ],
    },
}


def build(name, rows):
    fleets = (
        dashboard.QueryVariable("job")
        .label("Fleet")
        .datasource(SOURCE)
        .query("label_values(baton_workers_ready, job)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    models = (
        dashboard.QueryVariable("model")
        .label("Model")
        .datasource(SOURCE)
        .query('label_values(baton_workers_ready{job="$job"}, model_name)')
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # so that it covers release 0.1, whose series have no such label
        .current(VariableOption(text="All", value="$__all"))
    )
    board = (
        dashboard.Dashboard(f"Baton: {name}")
        .uid(f"baton-{name}")
        .tags(["baton"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Source").type("prometheus"))
        .with_variable(fleets)
        .with_variable(models)
    )
    for row, panels in rows.items():
        board.with_row(dashboard.Row(row))
        for title, unit, queries in panels:
            panel = timeseries.Panel().title(title).unit(unit).min(0).datasource(SOURCE).span(8).height(8)
            panel.legend(common.VizLegendOptions().show_legend(True))
            panel.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
            for index, (legend, query) in enumerate(queries.items()):
                panel.with_target(
                    prometheus.Dataquery().expr(query).legend_format(legend).ref_id(chr(ord("A") + index))
                )
            if any(legend.startswith("target") for legend in queries):
                panel.override_by_regexp("^target.*", [DynamicConfigValue("custom.lineStyle", {"fill": "dash"})])
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels, 1):
        panel.id_val = number
    return built


if __name__ == "__main__":
    for name, rows in DASHBOARDS.items():
        text = JSONEncoder(sort_keys=True, indent=1).encode(build(name, rows))
        Path(sys.argv[1], f"baton-{name}.json").write_text(f"{text}\n")
