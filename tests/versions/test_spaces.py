import shutil

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.text.tokenizer import Tokenizer
from tests.support.tiny import edit_json


@pytest.mark.parametrize("name", ["LlamaTokenizer", "LlamaTokenizerFast"])
def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(tiny_model, tiny_tokenizer, tmp_path, name):
    """DeepSeek's are such. Transformers 5.15 builds that class as SentencePiece, whatever tokenizer.json says."""
    folder, text = shutil.copytree(tiny_model, tmp_path / "model"), "the runner  passes\nthe baton"
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    tokenizer = Tokenizer(open_checkpoint(str(folder), weights=False))
    tokens = tokenizer.encode(text, 99, add_special_tokens=False)
    assert tokens == tiny_tokenizer.encode(text, 99, add_special_tokens=False)
    assert tokenizer.decode(tokens) == b"".join(map(tokenizer.token_bytes, tokens)).decode() == text
