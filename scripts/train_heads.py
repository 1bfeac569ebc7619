"""Trains a tiny model that knows one text by heart, and heads for it: python -m scripts.train_heads FOLDER

The heads are written with Transformers' own layers, as their papers describe them, and saved in the published layouts.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.models.llama import modeling_llama as llama

# A token is one byte, and most pairs of them recur, so a head that saw only the last token would seldom be right.
TEXT = (
    "The first runner carries the baton to the second, who carries it round the bend to the third. The third runs "
    "the back straight, and the fourth brings the baton home. Then the runners rest, and the race starts again. "
)
HIDDEN, WINDOW, BATCH, STEPS, MEDUSA_HEADS = 48, 48, 8, 220, 3
CONFIG = {
    "vocab_size": 257,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 256,
}
HEAD_CONFIG = LlamaConfig(**CONFIG, num_hidden_layers=1, attn_implementation="sdpa", architectures=["LlamaForCausalLM"])
LAYERS, AUX_LAYERS = 4, (1, 2, 2)  # EAGLE-3 reads the inputs of the layers 2, LAYERS // 2 and LAYERS - 3, in order


def rotary(x: Tensor) -> tuple[Tensor, Tensor]:
    return llama.LlamaRotaryEmbedding(HEAD_CONFIG)(x, torch.arange(x.shape[1])[None])


class Eagle1(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc, self.layers = nn.Linear(2 * HIDDEN, HIDDEN), nn.ModuleList([llama.LlamaDecoderLayer(HEAD_CONFIG, 0)])
        self.layers[0].input_layernorm = nn.Identity()

    def forward(self, states: Tensor, next_tokens: Tensor) -> Tensor:
        x = self.fc(torch.cat([next_tokens, states], dim=-1))
        return self.layers[0](x, position_embeddings=rotary(x))


class Eagle3(nn.Module):
    def __init__(self, known: Tensor) -> None:
        super().__init__()
        self.fc, self.norm = nn.Linear(3 * HIDDEN, HIDDEN, bias=False), llama.LlamaRMSNorm(HIDDEN)
        self.midlayer = layer = llama.LlamaDecoderLayer(HEAD_CONFIG, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(HIDDEN)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * HIDDEN, getattr(layer.self_attn, name).out_features, False))
        self.lm_head = nn.Linear(HIDDEN, len(known), bias=False)
        self.register_buffer("d2t", known - torch.arange(len(known)))
        self.register_buffer("t2d", torch.isin(torch.arange(CONFIG["vocab_size"]), known))

    def forward(self, states: Tensor, next_tokens: Tensor) -> Tensor:
        layer = self.midlayer
        both = torch.cat([layer.input_layernorm(next_tokens), layer.hidden_norm(states)], dim=-1)
        states = states + layer.self_attn(both, position_embeddings=rotary(states), attention_mask=None)[0]
        return states + layer.mlp(layer.post_attention_layernorm(states))


class MedusaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.silu(self.linear(x))


def make_tokenizer() -> Tokenizer:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def train(module: nn.Module, loss_of_a_batch) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.012, total_steps=STEPS, pct_start=0.15)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of_a_batch().backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        schedule.step()


def miss(logits: Tensor, tokens: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def save(folder: Path, module: nn.Module, config: dict, name: str = "model.safetensors") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(module.state_dict(), folder / name)
    (folder / "config.json").write_text(json.dumps(config))


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokenizer = make_tokenizer()
    text = torch.tensor(tokenizer.encode(TEXT).ids)
    windows = torch.cat([text, text]).unfold(0, WINDOW, 1)[: len(text)]

    def some() -> Tensor:
        return torch.randint(len(windows), (BATCH,))

    target = LlamaForCausalLM(LlamaConfig(**CONFIG, num_hidden_layers=LAYERS))
    train(target, lambda: target(batch := windows[some()], labels=batch).loss)
    target.requires_grad_(False).save_pretrained(folder / "target")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder / "target")
    hidden = target(windows, output_hidden_states=True).hidden_states
    vectors, final, features = hidden[0], hidden[-1], torch.cat([hidden[layer] for layer in AUX_LAYERS], dim=-1)

    known = text.unique()
    eagle1, eagle3 = Eagle1(), Eagle3(known)
    heads = (nn.Sequential(MedusaBlock(), nn.Linear(HIDDEN, CONFIG["vocab_size"], False)) for _ in range(MEDUSA_HEADS))
    medusa = nn.ModuleList(heads)

    def eagle1_loss() -> Tensor:
        rows = some()
        guess = eagle1(final[rows, :-2], vectors[rows, 1:-1])
        return functional.smooth_l1_loss(guess, final[rows, 1:-1]) + miss(target.lm_head(guess), windows[rows, 2:]) / 4

    def eagle3_loss() -> Tensor:
        rows, loss = some(), 0
        states = eagle3.fc(features[rows])
        for ahead in (1, 2):  # it also learns to go on from its own states
            states = eagle3(states[:, : WINDOW - ahead - 1], vectors[rows, ahead:-1])
            loss += miss(eagle3.lm_head(eagle3.norm(states)), torch.searchsorted(known, windows[rows, ahead + 1 :]))
        return loss

    def medusa_loss() -> Tensor:
        rows = some()
        return sum(miss(head(final[rows, :-ahead]), windows[rows, ahead:]) for ahead, head in enumerate(medusa, 2))

    for module, loss in ((eagle1, eagle1_loss), (eagle3, eagle3_loss), (medusa, medusa_loss)):
        train(module, loss)
    save(folder / "eagle", eagle1, HEAD_CONFIG.to_dict())
    save(folder / "eagle3", eagle3, HEAD_CONFIG.to_dict() | {"draft_vocab_size": len(known)})
    save(
        folder / "medusa",
        medusa,
        {"medusa_num_heads": MEDUSA_HEADS, "medusa_num_layers": 1},
        "medusa_lm_head.safetensors",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
