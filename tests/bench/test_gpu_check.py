"""How `baton gpu-check` runs its sections. tests/gpu has the sections themselves."""

import json
import os

import pytest

from baton import BatonError
from baton.checkpoint.parse import parse_model_config
from baton_bench.gpu_check.bench import Finding, Sizes
from baton_bench.gpu_check.models import LLAMA_8B
from baton_bench.gpu_check.run import gpu_check, run_sections


def dies(bench):
    yield Finding("before the fault", {"rate": 2})
    os._exit(3)


def raises(bench):
    raise BatonError("it does not fit.")


def passes(bench):
    yield Finding("after the others")


@pytest.mark.full
def test_one_failure_hides_no_other_result(tmp_path):
    with pytest.raises(BatonError, match=r"these sections failed: dies, raises\."):
        run_sections({each.__name__: each for each in (dies, raises, passes)}, "a GPU", tmp_path, object, Sizes())
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["seconds"].keys() == (sections := report["sections"]).keys()
    assert {name: [(each["text"], each["passed"]) for each in found] for name, found in sections.items()} == {
        "dies": [("before the fault", True), ("its process ended with code 3", False)],
        "raises": [("it does not fit.", False)],
        "passes": [("after the others", True)],
    }


def test_what_cannot_work_is_refused_before_any_section_runs(tmp_path):
    with pytest.raises(BatonError, match="no section 'bf17'; choose from kernels, "):
        gpu_check(["bf17"], tmp_path)
    with pytest.raises(BatonError, match="needs a GPU"):
        gpu_check([], tmp_path)
    with pytest.raises(BatonError, match="cannot write /dev/null"):
        run_sections({"passes": passes}, "a GPU", tmp_path / "/dev/null", object, Sizes())


def test_the_shape_is_that_of_llama_8b():
    assert parse_model_config(LLAMA_8B).num_parameters == pytest.approx(8.03e9, rel=1e-3)
