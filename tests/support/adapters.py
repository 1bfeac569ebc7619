"""LoRA adapters, saved by PEFT."""

import torch
from transformers import AutoModelForCausalLM

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def save_adapter(base_folder, folder, seed=0, **lora_config):
    """Both of its matrices are random, so that it changes every answer."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"target_modules": PROJECTIONS, "init_lora_weights": False} | lora_config)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base_folder), config).save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logprobs(base_folder, folder, token_ids):
    """After each token. With no `folder`, the base model's."""
    from peft import PeftModel

    model = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, folder) if folder else model
    return model.eval()(torch.tensor([token_ids])).logits[0].log_softmax(dim=1)
