"""The fields that every generating route takes."""

from dataclasses import fields
from typing import Annotated

from pydantic import Field, StrictInt

from baton.core.sampling_params import MAX_CHOICES, SamplingParams
from baton_router.api.parsing.bodies import Body, Items, Json

MAX_CHOICES_IN_ALL = 1024


class QueuedBody(Body):
    """Of any request that workers compute."""

    stream: bool = False
    priority: int = 0
    cache_salt: Annotated[str, Field(max_length=1024)] = ""


class GenerationBody(QueuedBody):
    """A sampling field that is left out takes the model's default, or else that of `SamplingParams`."""

    unsupported = {  # noqa: RUF012 - a ClassVar
        **dict.fromkeys(("audio", "chat_template", "prompt_embeds", "structural_tag", "web_search_options"), ()),
        **dict.fromkeys(("functions", "logits_processors"), ([],)),
        # Completions and chats declare these, so only the other routes refuse them.
        **dict.fromkeys(("echo", "use_beam_search", "return_tokens_as_token_ids"), (False,)),
        "prompt_logprobs": (),
        "best_of": (1,),
        "modalities": ([], ["text"]),
        "suffix": ("",),
    }

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[StrictInt] | None = None
    allowed_token_ids: Items[StrictInt] | None = None
    bad_words: Items[str] | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def count_choices(self) -> int:
        """Before anything has been checked."""
        return min(max(self.n or 1, 1), MAX_CHOICES)

    def sampling_fields(self) -> Json:
        names = self.model_fields_set & GenerationBody.model_fields.keys()
        return {field.name: getattr(self, field.name) for field in fields(SamplingParams) if field.name in names}
