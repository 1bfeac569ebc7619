"""From a body's bytes to its plan or its answer. These run in the preprocessing processes."""

from dataclasses import dataclass

from baton_router.api.plan import Plan, encode_json
from baton_router.api.routes.table import GENERATING, TOKENIZING
from baton_router.model import ServedModel
from baton_router.serving.admission import Admission


@dataclass(frozen=True)
class Planned:
    plan: Plan
    choices: int
    priority: int
    stream: bool


def plan(path: str, data: bytes, model: ServedModel, max_len: int, admission: Admission, seqs: int) -> Planned:
    body = GENERATING[path].parse(data)
    model.check_name(body.model)
    admission.check(seqs, body.priority)  # a full router does not tokenize what it will turn away
    return Planned(body.plan(model, max_len), body.count_choices(), body.priority, body.stream)


def answer(path: str, data: bytes, model: ServedModel, max_len: int) -> bytes:
    body = TOKENIZING[path].parse(data)
    model.check_name(body.model)
    return encode_json(body.answer(model, max_len))
