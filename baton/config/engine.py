"""Settings of the model and the engine.

A field here is the one declaration of a setting: its flag, its BATON_* variable, its argument of `LLM` and its row in
docs/settings.md all come from it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin, get_type_hints

from baton.config.eplb import EplbConfig, parse_eplb_config
from baton.config.lora import parse_lora_modules
from baton.config.profiler import parse_profiler_config
from baton.config.speculative import parse_speculative_config
from baton.config.values import as_tuple, is_json_object
from baton.core.cache_spec import FP8_KV
from baton.core.errors import BatonError
from baton.core.parallel import Split

MAX_RANKS = 256
MAX_IMAGES = 16
QUANTIZED_AT_LOAD = ("fp8", "int8", "int4")
# vLLM's names for them. Some also name its kernel.
_CHECKPOINT_FORMATS = ["auto-round", "awq", "awq_marlin", "compressed-tensors", "gptq", "gptq_marlin", "modelopt"]
_CHECKPOINT_FORMATS += ["modelopt_fp4", "modelopt_mixed", "moe_wna16", "mxfp4"]
# The default --max-num-batched-tokens: enough rows for the kernels' peak, in a step that notices an abort soon.
TOKEN_BUDGET = {"cpu": 256, "cuda": 8192}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_range(settings: object, names: str, low: int, high: int | None = None) -> None:
    """Check the whole-number settings with these space-separated names, where they are set."""
    for name in names.split():
        value = getattr(settings, name)
        if value is not None and not (isinstance(value, int) and low <= value <= (value if high is None else high)):
            allowed = f"{low} or more" if high is None else f"from {low} to {high}"
            raise BatonError(f"{flag(name)} must be a whole number, {allowed}, not {value!r}.")


def _require_choices(settings: object) -> None:
    for name, hint in get_type_hints(type(settings)).items():
        if get_origin(hint) is Literal and (value := getattr(settings, name)) not in get_args(hint):
            raise BatonError(f"{flag(name)} must be one of {', '.join(get_args(hint))}, not {value!r:.40}.")


@dataclass(frozen=True)
class ModelChoice:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face hub name, or a folder with config.json, tokenizer.json and safetensors weights."""
    revision: str | None = field(default=None, kw_only=True)
    """The hub model's branch, tag or commit. By default, main. A folder ignores it."""
    served_model_name: tuple[str, ...] = field(default=(), kw_only=True)
    """The model's names in the API. The first is in answers, and must be the same on the router and its workers. By
    default, MODEL as it was given."""
    tokenizer: str | None = field(default=None, kw_only=True)
    """A hub name or a folder from which to take the tokenizer and its chat template, in place of the model's own."""
    tokenizer_revision: str | None = field(default=None, kw_only=True)
    """The branch, tag or commit of the tokenizer. By default, the model's, or main for another's."""
    hf_overrides: dict[str, Any] | None = field(default=None, kw_only=True)
    """Fields that replace those of config.json, as JSON. Give the router and its workers the same."""
    download_dir: str | None = field(default=None, kw_only=True)
    """The folder in which hub models are kept. By default, the Hugging Face cache."""
    model_impl: Literal["auto", "vllm", "transformers"] = field(default="auto", kw_only=True)
    """Whose code runs the model. With auto it is Baton's own where Baton has the family, and otherwise Transformers'.
    vllm allows only Baton's own."""
    quantization: str | None = field(default=None, kw_only=True)
    """fp8, int8 or int4 quantizes a 16-bit checkpoint as it loads. A quantized checkpoint needs no flag, and its
    format's name, such as awq or modelopt, changes nothing."""
    runner: Literal["auto", "generate", "pooling"] = field(default="auto", kw_only=True)
    """Whether the model generates text, or gives embeddings and scores (pooling). With auto it does all that it can."""
    convert: Literal["auto", "none", "embed"] = field(default="auto", kw_only=True)
    """With embed, a language model with no sentence-transformers files gives embeddings too, from its last token."""
    pooler_config: dict[str, Any] | None = field(default=None, kw_only=True)
    """Pooling other than the checkpoint's, as JSON: `{"pooling_type": "MEAN", "use_activation": false}`."""
    limit_mm_per_prompt: dict[str, Any] | None = field(default=None, kw_only=True)
    """The most images in a request, as JSON: `{"image": 4}`. By default 16. With 0, no vision tower is loaded."""
    language_model_only: bool = field(default=False, kw_only=True)
    """Load no vision tower, and take no images."""
    mm_processor_kwargs: dict[str, Any] | None = field(default=None, kw_only=True)
    """Settings of the model's image processor that replace its own, as JSON: `{"do_image_splitting": false}`."""

    def __post_init__(self) -> None:
        for name in ("model", "revision", "tokenizer", "tokenizer_revision", "download_dir"):
            if not isinstance(value := getattr(self, name), str if name == "model" else str | None):
                kind = "a hub name or a folder" if name in ("model", "tokenizer") else "text"
                raise BatonError(f"{flag(name)} must be {kind}, not {value!r:.40}.")
        if not (self.hf_overrides is None or is_json_object(self.hf_overrides)):
            raise BatonError("--hf-overrides must be a dict of config.json's fields, with values that JSON can hold.")
        for name in ("pooler_config", "limit_mm_per_prompt", "mm_processor_kwargs"):
            if not (getattr(self, name) is None or is_json_object(getattr(self, name))):
                raise BatonError(f"{flag(name)} must be a dict, with values that JSON can hold.")
        if type(self.max_images) is not int or self.max_images < 0:
            raise BatonError("--limit-mm-per-prompt: image must be a whole number, 0 or more.")
        _require_choices(self)
        if self.quantization not in (None, "none", *QUANTIZED_AT_LOAD, *_CHECKPOINT_FORMATS):
            raise BatonError(
                f"--quantization must be one of {', '.join(QUANTIZED_AT_LOAD)}, or the format of the checkpoint "
                f"({', '.join(_CHECKPOINT_FORMATS)}), not {self.quantization!r:.40}."
            )
        names = dict.fromkeys(filter(None, as_tuple(self.served_model_name)))
        object.__setattr__(self, "served_model_name", tuple(names))

    @property
    def max_images(self) -> int:
        given = (self.limit_mm_per_prompt or {}).get("image", MAX_IMAGES)
        count: int = given.get("count", MAX_IMAGES) if isinstance(given, dict) else given
        return 0 if self.language_model_only else count

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def names(self) -> tuple[str, ...]:
        """All that clients may call it. Answers and workers use the first."""
        return self.served_model_name or (self.model,)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs; auto takes CUDA where there is a GPU."""
    dtype: Literal["auto", "float32", "float16", "bfloat16", "float", "half"] = "auto"
    """The model's type; auto is the checkpoint's, in 16 bits. On a CPU it is the type of the KV, and with bfloat16 that
    of a product's inputs where the processor is faster so. Integer and FP4 weights have 8-bit inputs there. float32 is
    the exact mode."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"] = "auto"
    """With fp8 or fp8_e4m3, KV is kept in 8 bits, with the checkpoint's scales if it has them. With the others it has
    the model's type."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """Where weights come from. With dummy they are random and none are downloaded."""
    max_model_len: int | None = None
    """The most tokens in a request, prompt and answer together: 32K is 32,768, and 32k is 32,000. By default, and with
    auto or -1, the model's own limit, or less if no more fits a GPU."""
    max_num_batched_tokens: int | None = None
    """The most tokens in one step; longer prompts go in chunks. By default 256 on a CPU and 8192 on a GPU. A worker
    with streams takes fewer where --target-tpot leaves no time for them. It is raised where a step must hold a whole
    image or an encoder's longest input, and an encoder has 512 or more by default."""
    long_prefill_token_threshold: int = 0
    """The most tokens of one prompt in a step, so that short prompts can pass a long one. 0 is no limit."""
    max_num_seqs: int = 256
    """The most requests that one engine runs at a time."""
    num_gpu_blocks_override: int | None = None
    """The size of the KV pool in 16-token blocks. By default, what is left of a GPU's memory; on a CPU, 512 MiB or one
    longest request if that is more. Pools for sliding windows and recurrent state follow from it."""
    gpu_memory_utilization: float = 0.9
    """The share of a GPU's memory that an engine may use. `baton serve` divides it among the workers on one GPU."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts that begin alike."""
    scheduling_policy: Literal["priority", "fcfs"] = "priority"
    """The queue's order: lowest `priority` first and then by arrival, or by arrival alone."""
    async_scheduling: bool | None = None
    """Launch each step before the last one's tokens are read. By default, on a GPU only."""
    enforce_eager: bool = False
    """Use no CUDA graphs."""
    attention_backend: str = "auto"
    """What attends for long prompts on a GPU: FLASHINFER, FLASH_ATTN (torch's) or TRITON_ATTN (Baton's own). Any other
    name is taken as auto, the first that is installed, suits the GPU and passes its check."""
    allow_kernel_fallback: bool = False
    """Let a worker become ready although a GPU kernel failed its check and a slow one stands in."""
    profiler_config: dict[str, Any] | None = None
    """Allow torch profiles, as JSON: `{"torch_profiler_dir": "traces"}`. POST /start_profile then begins one."""
    speculative_config: str | None = None
    """Speculative decoding, as JSON: `{"method": "ngram"}`, or a draft model or head. `LLM` takes a dict too."""
    enable_lora: bool = False
    """Serve LoRA adapters. A request names one as its model."""
    lora_modules: tuple[str, ...] = ()
    """Adapters to serve from the start, each as `name=path`. A path is a folder that PEFT saved, or a hub name."""
    lora_dir: str | None = None
    """A folder from within which clients may load adapters at run time. Without it, they can load and unload none."""
    max_loras: int = 8
    """The most adapters in one step. Requests for others wait."""
    max_lora_rank: int = 16
    """The highest rank of an adapter. Room for --max-loras of that rank is kept on the device."""
    max_cpu_loras: int = 16
    """How many adapters stay in host memory while no request uses them. Others are read again when needed."""
    tensor_parallel_size: int = 1
    """Split every layer over this many devices. On a CPU, a device is a process."""
    pipeline_parallel_size: int = 1
    """Split the layers into this many stages, each with its own devices."""
    enable_expert_parallel: bool = False
    """Give each tensor-parallel rank some of the experts whole, in place of a slice of every one."""
    enable_eplb: bool = False
    """With expert parallelism, move experts between the ranks to even out their measured load."""
    eplb_config: dict[str, Any] | None = None
    """How that is done, as JSON: `{"num_redundant_experts": 8, "step_interval": 3000}`."""
    nnodes: int = 1
    """How many hosts one worker's devices are spread over."""
    node_rank: int = 0
    """Which of them this is. Host 0 takes the requests, and the others run with --headless."""
    master_addr: str = "127.0.0.1"
    """The address of host 0, on which it waits for the others."""
    master_port: int = 29501
    """The port on which it waits."""
    threads: int | None = None
    """CPU kernel threads of one engine. By default, every core, at which the workers of `baton serve` take turns. If
    it is given, they run side by side."""

    def __post_init__(self) -> None:
        require_range(self, "max_num_batched_tokens max_num_seqs num_gpu_blocks_override threads", 1)
        require_range(self, "long_prefill_token_threshold", 0)
        require_range(self, "max_model_len", 2)
        require_range(self, "tensor_parallel_size pipeline_parallel_size nnodes", 1, MAX_RANKS)
        require_range(self, "node_rank", 0, self.nnodes - 1)
        require_range(self, "master_port", 1, 65535)
        if self.split.ranks % self.nnodes or self.split.ranks > MAX_RANKS:
            raise BatonError(
                f"--tensor-parallel-size times --pipeline-parallel-size is {self.split.ranks}, but it must be a "
                f"multiple of --nnodes {self.nnodes}, and {MAX_RANKS} at most."
            )
        if isinstance(given := vars(self)["speculative_config"], Mapping):
            object.__setattr__(self, "speculative_config", json.dumps(dict(given), default=str))
        elif not isinstance(given, str | None):
            raise BatonError(f"--speculative-config must be JSON or a dict, not {given!r:.40}.")
        try:
            if self.speculative_config:
                parse_speculative_config(self.speculative_config)
        except BatonError as error:
            raise BatonError(f"--speculative-config: {error}") from error
        if self.enable_eplb and not (self.enable_expert_parallel and self.tensor_parallel_size > 1):
            raise BatonError("--enable-eplb needs --enable-expert-parallel, and a --tensor-parallel-size above 1.")
        if self.eplb_config is not None and parse_eplb_config(self.eplb_config).num_redundant_experts and not self.eplb:
            raise BatonError("--eplb-config: num_redundant_experts needs --enable-eplb.")
        if self.profiler_config is not None:
            parse_profiler_config(self.profiler_config)
        if not (isinstance(share := self.gpu_memory_utilization, int | float) and 0 < share <= 1):
            raise BatonError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share!r}.")
        _require_choices(self)
        require_range(self, "max_loras max_lora_rank", 1, 512)
        require_range(self, "max_cpu_loras", 1)
        object.__setattr__(self, "lora_modules", as_tuple(self.lora_modules))
        if (parse_lora_modules(self.lora_modules) or self.lora_dir) and not self.enable_lora:
            raise BatonError("--lora-modules and --lora-dir need --enable-lora.")
        object.__setattr__(self, "dtype", {"float": "float32", "half": "float16"}.get(self.dtype, self.dtype))

    def require_gpus(self, found: int) -> None:
        if found < self.ranks_per_host:
            raise BatonError(
                f"--tensor-parallel-size {self.tensor_parallel_size} and --pipeline-parallel-size "
                f"{self.pipeline_parallel_size} need {self.ranks_per_host} GPUs on this host, and it has {found}."
            )

    @property
    def split(self) -> Split:
        return Split(self.tensor_parallel_size, self.pipeline_parallel_size)

    @property
    def eplb(self) -> EplbConfig | None:
        return parse_eplb_config(self.eplb_config or {}) if self.enable_eplb else None

    @property
    def ranks_per_host(self) -> int:
        return self.split.ranks // self.nnodes

    @property
    def kv_dtype(self) -> str:
        if self.kv_cache_dtype.startswith("fp8"):
            return FP8_KV
        return "float16" if self.dtype == "auto" else self.dtype

    @property
    def dummy_weights(self) -> bool:
        return self.load_format == "dummy"
