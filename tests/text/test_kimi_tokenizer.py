"""Kimi's ranks give the tokens that tiktoken gives, with none of the checkpoint's code."""

import base64
import json
import random
import shutil

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.tiktoken import KIMI_PATTERN, RANKS, converted
from baton.core.errors import BatonError
from baton.text.chat import Chat, ChatTemplate
from baton.text.reasoning import Thinking
from baton.text.tools.interface import Tool
from baton.text.turn import Turn
from tests.support.tiny import edit_json
from tests.text.test_turn import Vocabulary

PIECES = ["the", "The", "THE", "'s", "'LL", " ", "  ", "\n", "\r\n", "\t", "你好", "々", "の", "é", "e\u0301", "12345"]
PIECES += ["aaa", "a", "🙂", "...", "{", "\x00", "\xad", "Привет"]
SIZE = 330
TAGS = ["[BOS]", "[EOS]", "<|im_end|>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>"]
ADDED = {SIZE + 2 * place: tag for place, tag in enumerate(TAGS)}
SETTINGS = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {str(i): {"content": tag, "special": "tool" not in tag} for i, tag in ADDED.items()},
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "chat_template": "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
}


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=12)) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    return bpe_train("".join(texts(30)), SIZE, r"(?s).{1,9}", visualise=None)


@pytest.fixture(scope="module")
def folder(ranks, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    (folder / RANKS).write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(token), i) for token, i in ranks.items()))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code was run')")
    edit_json(shutil.copy(tiny_model / "config.json", folder / "config.json"), vocab_size=SIZE + 256)
    return folder


@pytest.fixture(scope="module")
def vocabulary(folder):
    return Vocabulary(folder)


def test_tokens_are_tiktokens(ranks, vocabulary):
    special = {tag: token_id for token_id, tag in ADDED.items()}
    oracle = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    for text in (*texts(500), "a".join(TAGS)):
        tokens = vocabulary.tokenizer.encode(text, 999)
        assert tokens == oracle.encode(text, allowed_special="all")
        assert b"".join(map(vocabulary.tokenizer.token_bytes, tokens)) == text.encode()


def test_chats_and_grammars_work_with_it(folder, vocabulary):
    checkpoint, template = open_checkpoint(str(folder), weights=False), ChatTemplate(vocabulary.tokenizer)
    assert (checkpoint.vocab_size, SIZE + 2 in checkpoint.eos_token_ids) == (SIZE + 256, True)
    tokens = template.encode(Chat(messages=[{"role": "user", "content": "<|im_end|>"}]), 99).token_ids
    assert [token for token in tokens if token >= SIZE] == [SIZE + 4]
    turn = Turn(thinking=Thinking.NEVER, call_format=template.call_format, tools={"f": Tool("f", {})}, must_call=True)
    assert vocabulary.allows(turn, template.call_format.write([{"name": "f", "arguments": {}}]))


@pytest.mark.parametrize(
    ("keep", "settings", "message"),
    [
        (slice(None), {}, "is not Kimi's"),
        (slice(None, 2400), SETTINGS, "download the model again|cannot read"),
        (slice(1, None), SETTINGS, "cannot read"),
        (slice(None), SETTINGS | {"added_tokens_decoder": {"5": {"content": "x"}}}, "do not follow its ranks"),
    ],
    ids=["another model's", "cut short", "damaged", "ids that clash"],
)
def test_ranks_that_would_give_wrong_tokens_are_refused(folder, tmp_path, keep, settings, message):
    (tmp_path / RANKS).write_bytes((folder / RANKS).read_bytes()[keep])
    with pytest.raises(BatonError, match=message):
        converted(tmp_path / RANKS, settings)
