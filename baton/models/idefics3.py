"""Idefics3 and SmolVLM, whose text model is a Llama."""

from baton.models.llama import Llama


class Idefics3(Llama):
    renames = {"text_model": "language_model"}  # noqa: RUF012 - a ClassVar
