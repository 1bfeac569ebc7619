"""Tiny checkpoints that take images, pictures to give them, and Transformers as the judge of both."""

import base64
import copy
import io
import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from baton.text.chat import Chat, ChatTemplate
from baton.text.images import Attachments, image_rules
from baton.text.tokenizer import Tokenizer
from tests.support.engines import make_request
from tests.support.tiny import GEMMA4_SMALL, VOCAB_SIZE, _tokenizer, save_tiny_model

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 60}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 25}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 512}
_GEMMA4_TOWER |= {"pooling_kernel_size": 2, "standardize": True, "use_clipped_linears": True}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 3, 3]}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]

# The image token comes first among a family's tokens. The template writes `written` for an image.
_IDEFICS3 = {
    "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
    "written": "<image>",
    "outer": {"vision_config": _TOWER | {"image_size": 16}, "scale_factor": 2},
    "settings": {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}},
    "processor": ("Idefics3", "Idefics3", {"image_seq_len": 4}),
}
_QWEN = {
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "outer": {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    "text": {"rope_parameters": _MROPE, "num_hidden_layers": 3},
    "settings": {"size": {"shortest_edge": 256, "longest_edge": 2600}, "patch_size": 4},
    "processor": ("Qwen3VL", "Qwen2VL", {}),
}
_QWEN3_5 = _QWEN | {"text": {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}}}
_GEMMA3 = {
    "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "written": "<start_of_image>",
    "outer": {"vision_config": _TOWER | {"image_size": 40, "vision_use_head": False}, "mm_tokens_per_image": 25},
    "settings": {"size": {"height": 40, "width": 40}},
    "processor": ("Gemma3", "Gemma3", {"image_seq_length": 25}),
}
_GEMMA4 = {
    "tokens": ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"],
    "written": "<|image|>",
    "outer": {"vision_config": _GEMMA4_TOWER},
    "text": {"use_bidirectional_attention": "vision"},
    "settings": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    "processor": ("Gemma4", "Gemma4", {"feature_extractor": None}),
}
_UNIFIED_TOWER = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
VISION_MODELS = {
    "Idefics3": _IDEFICS3,
    "SmolVLM": _IDEFICS3,
    "Qwen3VL": _QWEN,
    "Qwen3VLMoe": _QWEN,
    "Qwen3_5": _QWEN3_5,
    "Qwen3_5Moe": _QWEN3_5,
    "Gemma3": _GEMMA3,
    "Gemma4": _GEMMA4,
    "Gemma4 small": _GEMMA4 | {"text": GEMMA4_SMALL | {"enable_moe_block": False}},
    "Gemma4Unified": _GEMMA4
    | {"outer": {"vision_config": _UNIFIED_TOWER}, "text": _GEMMA4["text"] | {"sliding_window": 80}},
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:{% if message.content is string %} "
    "{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'image' %}WRITTEN"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}assistant:"
)


def save_vision_model(folder, name):
    kind = VISION_MODELS[name]
    outer, text = kind["outer"] | {"image_token_id": VOCAB_SIZE}, {"vocab_size": 320} | kind.get("text", {})
    save_tiny_model(folder, f"{name.split()[0]}ForConditionalGeneration", outer=outer, **copy.deepcopy(text))
    edit_tensors(folder, _strengthen_tower)
    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.add_tokens(kind["tokens"], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("WRITTEN", kind["written"])
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(kind["settings"]))
    return folder


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _strengthen_tower(tensors):
    """Some of its matrices start as zeros, and the rest too small to show a mistake."""
    for name, tensor in tensors.items():
        if any(word in name for word in ("vision", "visual", "connector", "projector")):
            if tensor.ndim > 1:
                tensor.normal_(std=0.2)
            elif tensor.ndim == 0:  # the bounds of a clipped layer
                tensor.fill_(2 if name.endswith("max") else -2)


def picture(seed, width=50, height=30):
    """Patches of colour, which survive resizing."""
    colors = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(colors).resize((width, height), Image.Resampling.NEAREST)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_of_size(width, height):
    """Its header says so, and its pixels are too few."""
    data = file_of(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()}"


def user(*parts):
    """A message of texts, and of pictures or their files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def request_for(checkpoint, *parts, **params):
    tokenizer = Tokenizer(checkpoint)
    chat = Chat(messages=[user(*parts)], attachments=Attachments(image_rules(checkpoint, tokenizer)))
    prompt = ChatTemplate(tokenizer).encode(chat, 9999)
    return replace(make_request(prompt.token_ids, **params), images=prompt.images)


def transformers_processor(folder, name, **settings):
    kind = VISION_MODELS[name]
    whole, for_images, options = kind["processor"]
    named = dict(zip(["image", "boi", "eoi", "audio", "boa", "eoa"], kind["tokens"], strict=False))
    extra = {f"{key}_token": token for key, token in named.items()} if "Gemma" in name else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=extra, pad_token="<s>")
    settings = copy.deepcopy(kind["settings"]) | settings
    if name == "Gemma4Unified":  # its own processor needs torchvision
        settings |= {"patch_size": 8, "pooling_kernel_size": 1}

    class WithoutVideo(getattr(transformers, f"{whole}Processor")):
        def check_argument_for_proper_class(self, *_):
            pass

    options = options | ({"video_processor": None} if whole in ("Qwen3VL", "Gemma4") else {})
    image_processor = getattr(transformers, f"{for_images}ImageProcessorPil")(**settings)
    return WithoutVideo(image_processor=image_processor, tokenizer=tokenizer, **options)


class VisionOracle:
    def __init__(self, folder, processor):
        self.processor = processor
        self._vocab_size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()

    def inputs(self, *parts, **options):
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        template = self.processor.chat_template or self.processor.tokenizer.chat_template
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=template, tokenize=False, add_generation_prompt=True
        )
        images = [[part for part in parts if not isinstance(part, str)]]
        return self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **options)

    @torch.no_grad()
    def logprobs(self, inputs, answer):
        """Those from which each token of the answer is chosen."""
        more = torch.tensor([answer[:-1]], dtype=torch.int64)
        given = {key: value for key, value in inputs.items() if key != "attention_mask"}
        for key in given.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            given[key] = torch.cat([given[key], more * (key == "input_ids")], dim=1)
        logits = self.model(**given, use_cache=False).logits[0, -len(answer) :]
        return logits[:, : self._vocab_size].log_softmax(dim=1)
