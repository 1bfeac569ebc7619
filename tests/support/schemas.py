"""Asks a grammar whether it allows a value, as an answer in JSON or as a call's arguments in each format."""

import json
from itertools import permutations, product

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.grammar import GrammarCompiler
from baton.core.structured import LooseSchema, StructuredOutputsParams
from baton.text.grammar import GrammarWriter
from baton.text.tokenizer import Tokenizer
from baton.text.tools import choose_format
from baton.text.tools.interface import Tool
from baton.text.turn import Thinking, Turn, TurnReader
from tests.support.turns import FORMATS

PLACES = ("answer", "hermes", "qwen xml", "gemma 4")


class Grammars:
    def __init__(self, folder):
        checkpoint = open_checkpoint(str(folder), weights=False)
        self.tokenizer, self.compiler = Tokenizer(checkpoint), GrammarCompiler(checkpoint)

    def checker(self, place, schema, *, strict=False):
        """A function that tells whether some spelling of an object is allowed, and is read back as that object."""
        if place == "answer":
            shape = (StructuredOutputsParams if strict else LooseSchema)(json=schema)
            turn = Turn(thinking=Thinking.NEVER, shape=shape, shape_field="response_format")
        else:
            format, tools = choose_format(FORMATS[place][0], None), {"f": Tool("f", schema, strict, "tools[0]")}
            turn = Turn(thinking=Thinking.NEVER, call_format=format, tools=tools, must_call=True, parallel_calls=False)
        start = self.compiler.start(turn.grammar(GrammarWriter(self.tokenizer, self.compiler)))

        def means(text, value):
            matcher, tokens = start.deep_copy(), self.tokenizer.encode(text, 9999, add_special_tokens=False)
            if not (matcher.consume_tokens(tokens) and matcher.is_accepting()):
                return False
            reader = TurnReader(turn)
            reader.end(text)
            return _sorted(json.loads(reader.message.parts[0].text)) == _sorted(value)

        return lambda value: any(means(text, value) for text in _texts(place, value))


def _sorted(value):
    return json.dumps(value, sort_keys=True)


def _texts(place, value):
    if place == "qwen xml":
        for members in _members(value, lambda each: [*_json(each), *[each] * isinstance(each, str)]):
            listed = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in members)
            yield f"<tool_call>\n<function=f>\n{listed}</function>\n</tool_call>"
    elif place == "gemma 4":
        yield from (f"<|tool_call>call:f{text}<tool_call|>" for text in _gemma(value))
    elif place == "hermes":
        yield from (f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>' for text in _json(value))
    else:
        yield from _json(value)


def _members(value, spell):
    """A grammar fixes the order of keys, so these are in every order, if they are few."""
    for keys in permutations(value) if len(value) < 4 else (value, sorted(value)):
        yield from product(*([(key, text) for text in spell(value[key])] for key in keys))


def _json(value):
    if isinstance(value, dict):
        return ["{" + ",".join(f'"{key}":{text}' for key, text in each) + "}" for each in _members(value, _json)]
    if isinstance(value, list):
        return [f"[{','.join(items)}]" for items in product(*map(_json, value))]
    return [json.dumps(value)]


def _gemma(value):
    """In its own notation, with any part of it in JSON."""
    if isinstance(value, dict):
        own = ["{" + ",".join(f"{key}:{text}" for key, text in each) + "}" for each in _members(value, _gemma)]
    elif isinstance(value, list):
        own = [f"[{','.join(items)}]" for items in product(*map(_gemma, value))]
    else:
        own = [f'<|"|>{value}<|"|>'] * isinstance(value, str)
    return list(dict.fromkeys(own + _json(value)))
