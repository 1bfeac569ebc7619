"""Runs each section in a process of its own, since a fault on a GPU spoils all that its process does afterwards."""

import importlib
import json
import logging
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from baton.core.errors import BatonError, first_line
from baton.core.host.machine import usable_cores
from baton.kernels.device import Gpu
from baton_bench.gpu_check.bench import Bench, Finding, Sizes
from baton_bench.gpu_check.checks import check_kernels, check_kernels_of, check_layers
from baton_bench.gpu_check.handoff import check_handoff
from baton_bench.gpu_check.models import FP8_BY_BLOCK, FP8_BY_ROW, OTHER_FAMILIES, PACKED
from baton_bench.gpu_check.speed import time_dense, time_model, time_sampling, time_speculation

log = logging.getLogger(__name__)

Section = Callable[[Bench], Iterator[Finding]]
REPORT, FORMAT_VERSION = "report.json", 1
SECTION_SECONDS = 600


def _with_triton(module: str, name: str, bench: Bench) -> Iterator[Finding]:
    """A section that imports Triton, whose lack the others report."""
    section: Section = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return section(bench)


# These time nothing and mostly wait for the compiler, so they run side by side.
CHECKS: dict[str, Section] = {
    "kernels": partial(check_kernels, kind="dense", storage={}),
    "kernels-fp8": partial(check_kernels, kind="dense", storage=FP8_BY_ROW),
    "kernels-experts": partial(check_kernels, kind="sparse", storage={}),
    "kernels-experts-fp8": partial(check_kernels, kind="sparse", storage=FP8_BY_BLOCK),
    **{f"kernels-{name}": partial(check_kernels_of, config=config) for name, config in OTHER_FAMILIES.items()},
    **{f"kernels-{name}": partial(check_kernels, kind="sparse", storage=storage) for name, storage in PACKED.items()},
    "kernels-fp8-kv": partial(check_kernels, kind="dense", storage={}, fp8_kv=True),
    "kernels-indexer-fp8-kv": partial(check_kernels_of, config=OTHER_FAMILIES["indexer"], fp8_kv=True),
    "kernels-lora": partial(check_kernels, kind="dense", storage={}, lora_rank=64),
    "layers": check_layers,
}
SECTIONS: dict[str, Section] = CHECKS | {
    "bf16": time_dense,
    "fp8": partial(time_model, kind="dense", storage=FP8_BY_ROW),
    "fp8-blocks": partial(time_model, kind="dense", storage=FP8_BY_BLOCK),
    **{name: partial(time_model, kind="dense", storage=storage) for name, storage in PACKED.items()},
    "experts": partial(time_model, kind="sparse", storage={}),
    "speculation": time_speculation,
    "sampling": time_sampling,
    "lora": partial(_with_triton, "libraries", "time_lora"),
    "handoff": partial(check_handoff, is_direct=True),
    "handoff-files": partial(check_handoff, is_direct=False),
    "libraries": partial(_with_triton, "libraries", "time_libraries"),
    "tiles": partial(_with_triton, "tiles", "sweep_tiles"),
}


def gpu_check(names: Sequence[str], folder: Path) -> None:
    if unknown := [name for name in names if name not in SECTIONS]:
        raise BatonError(f"there is no section {unknown[0]!r:.40}; choose from {', '.join(SECTIONS)}.")
    if not torch.cuda.is_available():
        raise BatonError(f"gpu-check needs a GPU, and torch {torch.__version__} finds none.")
    sections = {name: section for name, section in SECTIONS.items() if name in names or not names}
    run_sections(sections, torch.cuda.get_device_name(), folder, Gpu, Sizes())


def run_sections(
    sections: Mapping[str, Section], hardware: str, folder: Path, open_gpu: Callable[[], Gpu], sizes: Sizes
) -> None:
    started, found, seconds = time.monotonic(), dict[str, list[dict[str, Any]]](), dict[str, float]()

    def save() -> None:
        head = {"format_version": FORMAT_VERSION, "kind": "gpu-check", "hardware": hardware, "torch": torch.__version__}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / REPORT).write_text(json.dumps(head | {"seconds": seconds, "sections": found}, indent=1) + "\n")
        except OSError as error:
            raise BatonError(f"cannot write {folder / REPORT}: {error.strerror}.") from error

    def run(name: str) -> list[Any]:
        begun = time.monotonic()
        findings = _isolated(name, sections[name], open_gpu, sizes, folder)
        seconds[name] = round(time.monotonic() - begun, 1)
        return findings

    save()
    print(f"{hardware}, torch {torch.__version__}", flush=True)
    together = [name for name in sections if name in CHECKS]
    for group in [together, *([name] for name in sections if name not in CHECKS)]:
        with ThreadPoolExecutor(usable_cores()) as pool:
            found |= dict(zip(group, pool.map(run, group), strict=True))
        save()
    print(f"Done in {time.monotonic() - started:.0f} s. The results are in {folder}.")
    if failed := [name for name, findings in found.items() if not all(each["passed"] for each in findings)]:
        raise BatonError(f"these sections failed: {', '.join(failed)}.")


def _isolated(name: str, section: Section, open_gpu: Callable[[], Gpu], sizes: Sizes, folder: Path) -> list[Any]:
    context = multiprocessing.get_context("forkserver")
    # Not Transformers, which imports any torchao that it finds. A fork cannot use CUDA once such a package has.
    context.set_forkserver_preload([__name__])
    with TemporaryDirectory(prefix="baton-gpu-check-") as scratch:
        (lines := Path(scratch, "findings")).touch()
        process = context.Process(target=_run, args=(name, section, open_gpu, sizes, lines, folder), daemon=True)
        process.start()
        process.join(SECTION_SECONDS)
        if (code := process.exitcode) != 0:
            process.kill()
            process.join()
            ending = f"it took more than {SECTION_SECONDS} s" if code is None else f"its process ended with code {code}"
            _record(name, Finding(ending, {}, passed=False), lines)
        return [json.loads(line) for line in lines.read_text().splitlines()]


def _run(name: str, section: Section, open_gpu: Callable[[], Gpu], sizes: Sizes, lines: Path, folder: Path) -> None:
    logging.basicConfig(format=f"{name}: %(message)s")
    logging.getLogger("baton.kernels").setLevel(logging.INFO)
    try:
        for finding in section(Bench(open_gpu(), sizes, lines.parent, folder)):
            _record(name, finding, lines)
    except Exception as error:
        if not isinstance(error, BatonError):
            log.exception("It has failed")
        _record(name, Finding(first_line(error), {}, passed=False), lines)


def _record(name: str, finding: Finding, lines: Path) -> None:
    print(f"{'ok' if finding.passed else 'FAILED':6} {name}: {finding.text}", flush=True)
    with lines.open("a") as file:
        print(json.dumps(finding._asdict()), file=file)
