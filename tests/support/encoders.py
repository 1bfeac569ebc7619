"""Tiny embedding models and rerankers, saved by sentence-transformers."""

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = [
    "the",
    "runner",
    "passes",
    "a",
    "baton",
    "to",
    "next",
    "and",
    "then",
    "other",
    "runners",
    "stop",
    "wait",
    "there",
    "by",
    "gate",
]
LONGEST = 40


def texts(*lengths):
    return [" ".join(WORDS[(length + 3 * index) % len(WORDS)] for index in range(length)) for length in lengths]


def save_encoder(folder, architecture="BertModel", **overrides):
    family = getattr(transformers, architecture)
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = {"vocab_size": 4 + len(WORDS), "max_position_embeddings": 66, "initializer_range": 0.2, "num_labels": 1}
    torch.manual_seed(0)
    model = family(family.config_class(**sizes | settings | {"pad_token_id": 1} | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    _tokenizer(has_types=architecture.startswith("Bert")).save_pretrained(folder)
    return folder


def save_embedder(folder, base, mode="mean", *, normalize=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(base), max_seq_length=LONGEST)
    body.tokenizer.pad_token = body.tokenizer.pad_token or body.tokenizer.eos_token
    stack = [body, modules.Pooling(body.get_embedding_dimension(), mode), *[modules.Normalize()] * normalize]
    SentenceTransformer(modules=stack, **options).save(str(folder))
    return folder


def _tokenizer(*, has_types):
    vocab = {word: index for index, word in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS])}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        model_max_length=LONGEST,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * has_types],
    )
