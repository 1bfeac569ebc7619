"""/v1/embeddings, /v1/score and /v1/rerank, with vLLM's fields. Each text or pair is a request of its own."""

import base64
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, StrictInt

from baton.checkpoint.pooling import PoolingConfig
from baton.core.errors import InvalidRequest
from baton.core.request import NOT_POOLING_MESSAGE, Request
from baton.core.sampling_params import check_number
from baton.text.pooling import Cut, PoolingInputs, embedding, scores
from baton.text.prompts import Side
from baton_router.api.parsing.bodies import Items, Json, Object
from baton_router.api.parsing.sampling import QueuedBody
from baton_router.api.plan import Plan
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

MAX_INPUTS = 2048
MAX_TOKENS_IN_ALL = 2**20

Texts = Annotated[Items[str], Field(min_length=1, max_length=MAX_INPUTS)]
Fields = Callable[[list[bytes]], Json]
"""From each request's vector to the reply's own fields. It passes between processes, so it is no closure."""


@dataclass(frozen=True)
class _Writer:
    id: str
    model: str
    fields: Fields

    def whole(self, generation: Generation) -> Json:
        tokens = generation.prompt_tokens
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            **self.fields([answer.pooled for answer in generation.answers]),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }


class PoolingBody(QueuedBody, ABC):
    unsupported = {"messages": (), "add_special_tokens": (True,), "endianness": ("native", "little")}  # noqa: RUF012

    stream: Literal[False] = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Side = "right"
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "normalize"))

    def count_choices(self) -> int:
        """Its inputs take turns, and so hold one place in the router's queue."""
        return 1

    @abstractmethod
    def prepare(self, inputs: PoolingInputs, cut: Cut, config: PoolingConfig) -> tuple[list[Request], str, Fields]:
        """Its requests, the start of its reply's id, and what writes the reply."""

    def plan(self, model: ServedModel, max_len: int) -> Plan:
        check_number("priority", self.priority, Integral, -(2**63), 2**63 - 1)
        if not (inputs := model.pooling):
            raise InvalidRequest(NOT_POOLING_MESSAGE, "model")
        cut = inputs.cut(max_len, self.truncate_prompt_tokens, self.truncation_side, MAX_TOKENS_IN_ALL)
        requests, kind, fields = self.prepare(inputs, cut, inputs.config_with(self.use_activation))
        requests = [replace(each, priority=self.priority, cache_salt=self.cache_salt) for each in requests]
        return Plan(requests, _Writer(f"{kind}-{secrets.token_hex(16)}", model.name, fields), repeats_prompt=True)


class EmbeddingsBody(PoolingBody):
    input: str | Texts | Items[StrictInt] | Annotated[Items[Items[StrictInt]], Field(max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    dimensions: int | None = None

    def prepare(self, inputs: PoolingInputs, cut: Cut, config: PoolingConfig) -> tuple[list[Request], str, Fields]:
        dtype = self.embed_dtype if self.encoding_format == "base64" else None
        requests = inputs.to_embed(self._inputs, cut, self.dimensions)
        return requests, "embd", partial(_embeddings, config, self.dimensions, dtype)

    @property
    def _inputs(self) -> Sequence[str | Sequence[int]]:
        is_one = isinstance(self.input, str) or not self.input or isinstance(self.input[0], int)
        return [self.input] if is_one else self.input  # type: ignore[list-item, return-value]


class ScoreBody(PoolingBody):
    text_1: str | Texts = Field(validation_alias=AliasChoices("text_1", "data_1", "queries"))
    text_2: str | Texts = Field(validation_alias=AliasChoices("text_2", "data_2", "documents", "items"))

    def prepare(self, inputs: PoolingInputs, cut: Cut, config: PoolingConfig) -> tuple[list[Request], str, Fields]:
        requests = inputs.to_score(_as_list(self.text_1), _as_list(self.text_2), cut)
        return requests, "score", partial(_scores, config, len(_as_list(self.text_2)))


class _Document(Object):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[Items[str | _Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True

    def prepare(self, inputs: PoolingInputs, cut: Cut, config: PoolingConfig) -> tuple[list[Request], str, Fields]:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        shown = [{"document": {"text": text}} if self.return_documents else {} for text in texts]
        requests = inputs.to_score([self.query], texts, cut, ("query", "documents"))
        return requests, "rerank", partial(_ranking, config, shown, self.top_n)


def _as_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _embeddings(config: PoolingConfig, dimensions: int | None, dtype: str | None, pooled: list[bytes]) -> Json:
    vectors = (embedding(each, config, dimensions) for each in pooled)
    written = (base64.b64encode(each.astype(dtype).tobytes()).decode() if dtype else each.tolist() for each in vectors)
    return {"data": ({"index": index, "object": "embedding", "embedding": each} for index, each in enumerate(written))}


def _scores(config: PoolingConfig, count: int, pooled: list[bytes]) -> Json:
    found = enumerate(scores(pooled, config, count))
    return {"data": ({"index": index, "object": "score", "score": score} for index, score in found)}


def _ranking(config: PoolingConfig, shown: list[Json], top_n: int, pooled: list[bytes]) -> Json:
    best_first = sorted(enumerate(scores(pooled, config, len(shown))), key=lambda each: -each[1])[: top_n or None]
    return {"results": ({"index": index, **shown[index], "relevance_score": score} for index, score in best_first)}
