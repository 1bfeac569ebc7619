"""`baton bench throughput`: a whole workload at once, through an engine in this process."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise

from tqdm import tqdm

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig, ModelChoice
from baton.core.errors import InvalidRequest, context_length_exceeded
from baton.core.request import Finish, Request
from baton.core.sampling_params import SamplingParams
from baton.engine.engine import Engine
from baton.engine.start import start_engine
from baton_bench.client.load import INTERRUPTED
from baton_bench.config import OutputConfig
from baton_bench.measurement import Measurement
from baton_bench.prompts import Lexicon, Prompts, load_tokenizer
from baton_bench.results.output import check_output, save
from baton_bench.results.plots import draw_measurement
from baton_bench.results.report import describe, print_measurement, say
from baton_bench.serve import raise_unless_measured
from baton_bench.summary import Outcome, Targets, summarize
from baton_bench.workload import Item, RequestsConfig, Workload, WorkloadConfig, load_workload

_WARM_UP = Workload((Item(0.0, prompt_tokens=32, output_tokens=4),) * 2)


def bench_throughput(model: ModelChoice, config: EngineConfig, load: RequestsConfig, output: OutputConfig) -> None:
    check_output(output, load.dataset_path)
    tokenizer_file = open_checkpoint(model, weights=False).tokenizer_file
    lexicon = Lexicon(load_tokenizer(str(tokenizer_file), download=False))
    workload = load_workload(WorkloadConfig(**asdict(load)), lexicon.count)
    say(f"{model.name} in this process", f"{describe(workload)}, all at once")
    engine = start_engine(open_checkpoint(model, weights=not config.dummy_weights), config)
    if _run(engine, _requests(_WARM_UP, lexicon, engine))[1]:
        raise KeyboardInterrupt
    outcomes, interrupted = _run(engine, _requests(workload, lexicon, engine))
    summary = summarize(outcomes, Targets())
    measurement = Measurement(outcomes=outcomes, summary=summary, notes=[*workload.notes], interrupted=interrupted)
    result = {"model": model.name, "engine": asdict(config), "workload": asdict(load), **measurement.as_json()}
    for of_targets in ("goodput", "share_met", "targets_met", "nearest_targets"):
        del result["summary"][of_targets]
    try:
        print_measurement(measurement, None)
    finally:
        save(output, "throughput", result, lambda canvas: draw_measurement(canvas, model.name, measurement, None))
    raise_unless_measured(measurement)


def _requests(workload: Workload, lexicon: Lexicon, engine: Engine) -> list[Request]:
    prompts, requests = Prompts(workload.prefix_block), []
    tokens: Sequence[int] = [*lexicon.ids_by_word.values()] or range(engine.limits.vocab_size)
    for index, item in enumerate(workload.items):
        ids = lexicon.tokenizer.encode(item.text).ids if item.text and lexicon.tokenizer else prompts.ids(item, tokens)
        params = SamplingParams(max_tokens=item.output_tokens, temperature=0, ignore_eos=True, seed=0)
        requests.append(Request(id=index, token_ids=ids, prompt_len=len(ids), params=params))
    return requests


def _run(engine: Engine, requests: list[Request]) -> tuple[list[Outcome], bool]:
    """Also whether Ctrl-C ended it."""
    outcomes = [Outcome(sent=0.0, prompt_tokens=each.prompt_len, error=_refusal(engine, each)) for each in requests]
    accepted = [request for request in requests if outcomes[request.id].error is None]
    times: dict[int, list[float]] = {request.id: [] for request in accepted}
    cached: dict[int, int] = {}
    start = time.perf_counter()
    try:
        with tqdm(total=len(accepted), unit="request", disable=None, leave=False) as bar:
            for request in accepted:
                engine.add(request)
            while times:
                outputs, now = engine.step(), time.perf_counter() - start
                for output in outputs:
                    index = output.request_id
                    times[index] += [now] * len(output.token_ids)
                    cached[index] = max(cached.get(index, 0), output.cached_tokens)
                    if output.finish:
                        error = None if output.finish in (Finish.LENGTH, Finish.STOP) else output.finish.value
                        outcomes[index] = _ended(outcomes[index], times[index], now, cached[index], error)
                        del times[index]
                        bar.update()
                if times:
                    engine.wait_for_work()
    except KeyboardInterrupt:
        now = time.perf_counter() - start
        for index, seen in times.items():
            outcomes[index] = _ended(outcomes[index], seen, now, 0, INTERRUPTED)
        return outcomes, True
    return outcomes, False


def _refusal(engine: Engine, request: Request) -> str | None:
    """As a server would refuse it. An engine would cut the answer short."""
    if (length := request.prompt_len + (request.params.max_tokens or 0)) > engine.limits.max_len:
        return str(context_length_exceeded(engine.limits.max_len, f"with its answer it has {length} tokens"))
    try:
        engine.limits.check(request)
    except InvalidRequest as error:
        return str(error)
    return None


def _ended(outcome: Outcome, times: list[float], now: float, cached_tokens: int, error: str | None) -> Outcome:
    return replace(
        outcome,
        first_token=times[0] if times else None,
        last_token=now,
        output_tokens=len(times),
        cached_tokens=cached_tokens,
        gaps=[after - before for before, after in pairwise(times)],
        error=error,
    )
