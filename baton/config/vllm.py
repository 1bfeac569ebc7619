"""vLLM's flags that are not Baton's own. Each has no effect, or is refused. docs/vllm-flags.md is made from these.

In the tables `name` is a switch, `name=` takes a value, and `name=...` takes several. The values in `name=a|b` ask for
nothing that Baton lacks, so they pass, as does a switch that is off.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.config.values import quoted
from baton.core.errors import BatonError

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
}

NO_EFFECT = {
    "a model may always choose to call a tool": "enable-auto-tool-choice",
    "it is always on": """
        enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint enable-reasoning""",
    "Baton never runs a checkpoint's code": "trust-remote-code code-revision=",
    "Baton takes no video or sound, and keeps and splits images in its own way": """
        media-io-kwargs= video-pruning-rate= mm-processor-cache-gb= mm-processor-cache-type=
        mm-shm-cache-max-object-size-mb= mm-encoder-tp-mode= mm-encoder-attn-backend= disable-mm-preprocessor-cache
        disable-chunked-mm-input skip-mm-profiling interleave-mm-strings""",
    "an adapter has the model's type, adds no tokens, and is split as the model is": """
        lora-dtype= lora-extra-vocab-size= fully-sharded-loras""",
    "Baton reads config.json, tokenizer.json and safetensors files in one way": """
        tokenizer-mode= config-format= safetensors-load-strategy= model-loader-extra-config= ignore-patterns=...
        max-parallel-loading-workers= use-tqdm-on-load""",
    "Baton chooses its own kernels": """
        attention-config= moe-backend= linear-backend= kernel-config= enable-flashinfer-autotune
        disable-cascade-attn mamba-backend= mamba-ssu-algorithm= gdn-prefill-backend= kda-prefill-backend=
        additional-config= performance-mode=""",
    "Baton chooses its own CUDA graphs, and --enforce-eager turns them off": """
        compilation-config= optimization-level= max-cudagraph-capture-size= cudagraph-capture-sizes=...
        cuda-graph-sizes=... max-seq-len-to-capture=""",
    "Baton starts and connects its own ranks": """
        distributed-executor-backend= data-parallel-backend= disable-custom-all-reduce all2all-backend=
        dcp-comm-backend= cp-kv-cache-interleave-size= dcp-kv-cache-interleave-size= enable-dbo
        dbo-decode-token-threshold= dbo-prefill-token-threshold= disable-nccl-for-dp-synchronization
        distributed-timeout-seconds= ray-workers-use-nsight""",
    "a block is always 16 tokens, also in --num-gpu-blocks-override": "block-size=",
    "Baton lays out its own caches": """
        prefix-caching-hash-algo= disable-hybrid-kv-cache-manager use-v2-block-manager calculate-kv-scales
        kv-sharing-fast-prefill mamba-block-size= mamba-cache-mode= mamba-cache-dtype= mamba-ssm-cache-dtype=
        enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds=""",
    "a preempted request is recomputed": "swap-space= preemption-mode=",
    "long prompts always go in chunks, which --max-num-batched-tokens bounds": """
        enable-chunked-prefill max-num-partial-prefills= max-long-partial-prefills=""",
    "Baton paces its own steps": """
        num-scheduler-steps= num-lookahead-slots= scheduler-delay-factor= multi-step-stream-outputs stream-interval=
        disable-async-output-proc""",
    "grammars always run on llguidance": """
        structured-outputs-config= guided-decoding-backend= guided-decoding-disable-fallback
        guided-decoding-disable-any-whitespace""",
    "the router is one process, with its own limits": """
        api-server-count= disable-frontend-multiprocessing tokenizer-pool-size= h11-max-incomplete-event-size=
        h11-max-header-count= shutdown-timeout= fail-on-environ-validation""",
    "a trace always has each phase of its request": "collect-detailed-traces=...",
    "one line ends each request, and its text is never logged": """
        disable-log-requests enable-log-requests enable-log-outputs enable-log-deltas max-log-len= uvicorn-log-level=
        disable-access-log-for-endpoints= log-config-file= log-error-stack""",
    "the statistics are always at /metrics": """
        disable-log-stats aggregate-engine-logging enable-server-load-tracking show-hidden-metrics-for-version=
        kv-cache-metrics kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics""",
}

REFUSED = {
    "weights stay on their device; spread them with --tensor-parallel-size": "cpu-offload-gb=0",
    "size the pool with --gpu-memory-utilization or --num-gpu-blocks-override": "kv-cache-memory-bytes=",
    "workers pull KV from each other as --kv-transfer says, and --kv names a store; give those instead": """
        kv-transfer-config= kv-offloading-size= kv-offloading-backend=""",
    "workers report their caches to Baton's own router; leave it out": "kv-events-config=",
    "experts start in order, and only their load moves them; leave it out, or give --enable-eplb": """
        expert-placement-strategy=linear""",
    "there is no context parallelism; leave it out, and use --tensor-parallel-size or --pipeline-parallel-size": """
        decode-context-parallel-size=1 prefill-context-parallel-size=1""",
    "only `baton serve` starts replicas; use that, or leave it out and start each worker yourself": """
        data-parallel-size=1""",
    "run `baton decode` for each replica, and `baton router --workers` in front of them": """
        data-parallel-size-local= data-parallel-rank= data-parallel-start-rank= data-parallel-address=
        data-parallel-rpc-port= data-parallel-hybrid-lb data-parallel-external-lb""",
    "a request names its adapter as its model; leave it out": "default-mm-loras=",
    "give --runner, --convert or --pooler-config instead": "task=auto|generate override-pooler-config=",
    "prompts are text, token ids, or images by URL; leave it out": """
        allowed-local-media-path= enable-prompt-embeds enable-mm-embeds""",
    "a worker cannot sleep; stop it to free its GPU": "enable-sleep-mode",
    "plugins are not loaded; leave it out, with any flag that names what the plugin adds": """
        tool-parser-plugin= tool-call-parser-plugin= reasoning-parser-plugin= io-processor-plugin=
        logits-processors=... logits-processor-pattern= worker-cls=auto worker-extension-cls= scheduler-cls=""",
    "the marks of reasoning come from --reasoning-parser or the chat template; leave it out": "reasoning-config=",
    "the router runs no tools; let the client run them": "tool-server=",
    "give it as a field of --speculative-config": """
        speculative-model= num-speculative-tokens= ngram-prompt-lookup-max= ngram-prompt-lookup-min=
        speculative-draft-tensor-parallel-size=""",
    "change the model's config with --hf-overrides": "rope-scaling= rope-theta= hf-config-path= disable-sliding-window",
    "set the variable HF_TOKEN instead": "hf-token=",
    "the tokenizer is always loaded; leave it out, and send token ids as the prompt": "skip-tokenizer-init tokens-only",
    "logprobs are the model's own, 20 at most for a token; leave it out": "max-logprobs=20 logprobs-mode=raw_logprobs",
    "a request asks for that itself, with `return_tokens_as_token_ids` or `stream_options`; leave it out": """
        return-tokens-as-token-ids enable-force-include-usage""",
    "the server decides a chat's template, and answers as the assistant; leave it out, or give --chat-template": """
        trust-request-chat-template response-role=assistant exclude-tools-when-tool-choice-none""",
    "the router serves its routes over HTTP on --host and --port; put a proxy in front of it for more": """
        uds= grpc middleware= disable-fastapi-docs enable-offline-docs""",
    "certificates are read once; restart the router when they change": "enable-ssl-refresh",
}

OTHER_VALUES = {
    "weights are read from Transformers' safetensors files; choose a checkpoint that has them, and leave it out": """
        load-format=hf|mistral|fastsafetensors|instanttensor|runai_streamer""",
    "Baton has no such parser; leave it out, and the chat template tells the format": """
        tool-call-parser= reasoning-parser=""",
}
"""Of flags that Baton has too, the values that it lacks."""


@dataclass(frozen=True)
class VllmFlag:
    text: str
    """Why it has no effect, or what to do instead."""
    is_switch: bool
    takes_several: bool
    harmless: tuple[str, ...] | None
    """None if every value is."""

    def check(self, name: str, value: object) -> str:
        """The line to log, unless it is refused. A switch's value is a bool."""
        if self.harmless is None:
            return f"{name} has no effect: {self.text}"
        if value is False or str(value).lower().removesuffix(".0") in self.harmless:
            return f"{name} has no effect: Baton works so already"
        # A value is shown only where it is what decides, since others may be secrets.
        shown = f" {quoted(value)}" if self.harmless else ""
        raise BatonError(f"{name}{shown} is not supported: {self.text}.")


def _read(table: Mapping[str, str], *, refused: bool) -> dict[str, VllmFlag]:
    flags = {}
    for text, entries in table.items():
        for name, equals, values in (entry.partition("=") for entry in entries.split()):
            harmless = () if values in ("", "...") else tuple(values.split("|"))
            flags[f"--{name}"] = VllmFlag(text, not equals, values == "...", harmless if refused else None)
    return flags


VLLM_FLAGS = _read(NO_EFFECT, refused=False) | _read(REFUSED, refused=True)
VLLM_VALUES = _read(OTHER_VALUES, refused=True)
