"""Tiny checkpoints with an MTP head, and that head as section 2.2 of DeepSeek-V3's report describes it."""

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.support.tiny import edit_json, save_tiny_model

_DEEPSEEK = {"layers.0": "model.layers.{n}", "norm": "model.layers.{n}.shared_head.norm"}
_DEEPSEEK_JOIN = ["model.layers.{n}.enorm", "model.layers.{n}.hnorm", "model.layers.{n}.eh_proj"]
_QWEN = {"layers": "mtp.layers", "norm": "mtp.norm"}
_QWEN_JOIN = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"]
_ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_ONE_QWEN_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
# A model that is the head's block alone, where its tensors go, and the names of the two norms and the projection.
HEADS = {
    "DeepseekV3ForCausalLM": (_ONE_LAYER, _DEEPSEEK, _DEEPSEEK_JOIN),
    "Glm4MoeForCausalLM": (_ONE_LAYER, _DEEPSEEK, _DEEPSEEK_JOIN),
    "GlmMoeDsaForCausalLM": (_ONE_LAYER | {"indexer_types": ["full"]}, _DEEPSEEK, _DEEPSEEK_JOIN),
    "Qwen3NextForCausalLM": (_ONE_QWEN_LAYER, _QWEN, _QWEN_JOIN),
    "Qwen3_5ForCausalLM": (_ONE_QWEN_LAYER, _QWEN, _QWEN_JOIN),
    "NemotronHForCausalLM": (
        {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": 2},
        {"layers": "mtp.layers", "norm_f": "mtp.layers.1.final_layernorm"},
        ["mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj"],
    ),
}


class PaperMtp:
    """It saves a checkpoint in `folder`."""

    def __init__(self, root, architecture):
        options, places, join = HEADS[architecture]
        self.folder = save_tiny_model(root / "model", architecture)
        block = save_tiny_model(root / "block", architecture, seed=1, **options)
        self._model, self._block = (AutoModelForCausalLM.from_pretrained(each).eval() for each in (self.folder, block))
        config, self._offset = self._model.config, architecture.startswith("Qwen")
        self._eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        self._join = [*(1 + torch.randn(2, 60) / 5), torch.randn(60, 120) / 10]

        head = {f"{name}.weight": tensor.clone() for name, tensor in zip(join, self._join, strict=True)}
        for name, tensor in load_file(block / "model.safetensors").items():
            for old, new in places.items():
                if (bare := name.partition(".")[2]).startswith(f"{old}."):
                    head[new + bare.removeprefix(old)] = tensor
        head = {name.format(n=config.num_hidden_layers): tensor for name, tensor in head.items()}
        save_file(load_file(self.folder / "model.safetensors") | head, self.folder / "new", {"format": "pt"})
        (self.folder / "new").replace(self.folder / "model.safetensors")
        edit_json(self.folder / "config.json", num_nextn_predict_layers=1)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Those from which each draft is chosen. Position i joins the state after token i with token i + 1."""
        states = self._model.base_model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(drafts)):
            embedded = self._model.get_input_embeddings()(torch.tensor([tokens[1:] + drafts[:count]]))
            normed = (
                functional.rms_norm(x, [60], weight + self._offset, self._eps)
                for x, weight in zip((embedded, states), self._join, strict=False)
            )
            guessed = self._block.base_model(inputs_embeds=torch.cat([*normed], 2) @ self._join[2].T).last_hidden_state
            states = torch.cat([states, guessed[:, -1:]], dim=1)
            yield self._model.lm_head(guessed[0, -1])
