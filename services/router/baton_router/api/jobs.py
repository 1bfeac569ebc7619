"""From a body's bytes to its plan or its answer. These run in the preprocessing processes."""

import codecs
from dataclasses import dataclass, replace

from pydantic import BaseModel, ValidationError

from baton_router.api.parsing.json_limits import check_containers
from baton_router.api.plan import Plan, encode_json
from baton_router.api.routes.table import GENERATING, TOKENIZING
from baton_router.model import ServedModel
from baton_router.serving.admission import Admission


@dataclass(frozen=True)
class Planned:
    plan: Plan
    choices: int
    priority: int


class _Named(BaseModel):
    model: str | None = None


def model_named(data: bytes) -> str | None:
    """What is wrong with a body is said when all of it is parsed."""
    check_containers(data)
    try:
        return _Named.model_validate_json(data.removeprefix(codecs.BOM_UTF8)).model
    except ValidationError:
        return None


def plan(path: str, data: bytes, model: ServedModel, max_len: int, admission: Admission, seqs: int) -> Planned:
    body = GENERATING[path].parse(data)
    model.check_name(body.model)
    admission.check(seqs, body.priority)  # a full router does not tokenize what it will turn away
    plan = body.plan(model, max_len)
    if model.adapter:
        plan = replace(plan, requests=[replace(each, adapter=model.adapter) for each in plan.requests])
    return Planned(plan, body.count_choices(), body.priority)


def answer(path: str, data: bytes, model: ServedModel, max_len: int) -> bytes:
    body = TOKENIZING[path].parse(data)
    model.check_name(body.model)
    return encode_json(body.answer(model, max_len))
