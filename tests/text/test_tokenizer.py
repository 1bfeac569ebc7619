import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from baton.checkpoint.files import Checkpoint
from baton.core.errors import InvalidRequest
from baton.text.tokenizer import Tokenizer
from tests.support.tiny import BOS

TEXT = "the runner  passes\n\t你好 🙂 é\x00\x7f\xa0\xad"


def test_byte_level_tokens_add_up_to_the_text(tiny_tokenizer):
    assert b"".join(map(tiny_tokenizer.token_bytes, tiny_tokenizer.encode(TEXT, 999)[1:])) == TEXT.encode()


def test_sentencepiece_tokens_keep_their_spaces_and_fallback_bytes(tmp_path, tiny_checkpoint):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "t", "h", "▁t"]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "t")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer = Tokenizer(Checkpoint(tmp_path, tiny_checkpoint.config))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(TEXT, 999))) == f" {TEXT}".encode()


@pytest.mark.parametrize("text", ["the", "<s>the"])
def test_a_prompt_gets_one_bos(tiny_tokenizer, text):
    assert tiny_tokenizer.encode(text, 99).count(BOS) == 1


@pytest.mark.parametrize(("text", "message"), [("x" * 10**6, "1000000 characters"), ("\ud800", "surrogate")], ids=len)
def test_text_that_cannot_be_a_prompt_is_refused_before_it_is_tokenized(tiny_tokenizer, text, message):
    with pytest.raises(InvalidRequest, match=message):
        tiny_tokenizer.encode(text, 100)
