from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SERVING: _ClassVar[State]
    DRAINING: _ClassVar[State]
    STUCK: _ClassVar[State]

class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNFINISHED: _ClassVar[Finish]
    STOP: _ClassVar[Finish]
    LENGTH: _ClassVar[Finish]
    HANDED_OFF: _ClassVar[Finish]
    NOT_FINITE: _ClassVar[Finish]
    HANDED_BACK: _ClassVar[Finish]
    GRAMMAR_FAILED: _ClassVar[Finish]
    LOADED: _ClassVar[Finish]
    REFUSED: _ClassVar[Finish]
    RULED_OUT: _ClassVar[Finish]
    GRAMMAR_TOO_COSTLY: _ClassVar[Finish]
SERVING: State
DRAINING: State
STUCK: State
UNFINISHED: Finish
STOP: Finish
LENGTH: Finish
HANDED_OFF: Finish
NOT_FINITE: Finish
HANDED_BACK: Finish
GRAMMAR_FAILED: Finish
LOADED: Finish
REFUSED: Finish
RULED_OUT: Finish
GRAMMAR_TOO_COSTLY: Finish

class ToWorker(_message.Message):
    __slots__ = ("submit", "abort", "resend_cache", "profile", "hand_back", "set_role", "target_tpot", "hold", "read_adapter", "adapter_changes")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    RESEND_CACHE_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    HAND_BACK_FIELD_NUMBER: _ClassVar[int]
    SET_ROLE_FIELD_NUMBER: _ClassVar[int]
    TARGET_TPOT_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    READ_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_CHANGES_FIELD_NUMBER: _ClassVar[int]
    submit: Submit
    abort: int
    resend_cache: bool
    profile: bool
    hand_back: int
    set_role: str
    target_tpot: float
    hold: bool
    read_adapter: AdapterReading
    adapter_changes: AdapterChanges
    def __init__(self, submit: _Optional[_Union[Submit, _Mapping]] = ..., abort: _Optional[int] = ..., resend_cache: bool = ..., profile: bool = ..., hand_back: _Optional[int] = ..., set_role: _Optional[str] = ..., target_tpot: _Optional[float] = ..., hold: bool = ..., read_adapter: _Optional[_Union[AdapterReading, _Mapping]] = ..., adapter_changes: _Optional[_Union[AdapterChanges, _Mapping]] = ...) -> None: ...

class ToRouter(_message.Message):
    __slots__ = ("hello", "status", "verdict", "cache", "starts", "outputs", "adapter_read")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_READ_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    status: Status
    verdict: Verdict
    cache: CacheUpdate
    starts: _containers.RepeatedCompositeFieldContainer[Start]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    adapter_read: AdapterReading
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., cache: _Optional[_Union[CacheUpdate, _Mapping]] = ..., starts: _Optional[_Iterable[_Union[Start, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., adapter_read: _Optional[_Union[AdapterReading, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("id", "token_ids", "prompt_len", "params", "priority", "cache_salt", "hand_off", "may_refuse", "log_id", "grammar", "lease", "source", "load_only", "adapter", "images", "pooling", "second_text")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    HAND_OFF_FIELD_NUMBER: _ClassVar[int]
    MAY_REFUSE_FIELD_NUMBER: _ClassVar[int]
    LOG_ID_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LOAD_ONLY_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    SECOND_TEXT_FIELD_NUMBER: _ClassVar[int]
    id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_len: int
    params: Sampling
    priority: int
    cache_salt: str
    hand_off: bool
    may_refuse: bool
    log_id: str
    grammar: str
    lease: bool
    source: Source
    load_only: bool
    adapter: Adapter
    images: _containers.RepeatedCompositeFieldContainer[Image]
    pooling: bool
    second_text: int
    def __init__(self, id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_len: _Optional[int] = ..., params: _Optional[_Union[Sampling, _Mapping]] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[str] = ..., hand_off: bool = ..., may_refuse: bool = ..., log_id: _Optional[str] = ..., grammar: _Optional[str] = ..., lease: bool = ..., source: _Optional[_Union[Source, _Mapping]] = ..., load_only: bool = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., pooling: bool = ..., second_text: _Optional[int] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "digest", "path")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    path: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class AdapterReading(_message.Message):
    __slots__ = ("id", "adapter", "refusal")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    id: int
    adapter: Adapter
    refusal: Refusal
    def __init__(self, id: _Optional[int] = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ...) -> None: ...

class AdapterChanges(_message.Message):
    __slots__ = ("changes",)
    class Change(_message.Message):
        __slots__ = ("adapter", "time", "is_unloaded")
        ADAPTER_FIELD_NUMBER: _ClassVar[int]
        TIME_FIELD_NUMBER: _ClassVar[int]
        IS_UNLOADED_FIELD_NUMBER: _ClassVar[int]
        adapter: Adapter
        time: int
        is_unloaded: bool
        def __init__(self, adapter: _Optional[_Union[Adapter, _Mapping]] = ..., time: _Optional[int] = ..., is_unloaded: bool = ...) -> None: ...
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedCompositeFieldContainer[AdapterChanges.Change]
    def __init__(self, changes: _Optional[_Iterable[_Union[AdapterChanges.Change, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "digest", "borders", "rows", "columns")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BORDERS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    digest: bytes
    borders: _containers.RepeatedScalarFieldContainer[int]
    rows: int
    columns: int
    def __init__(self, data: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., borders: _Optional[_Iterable[int]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("addresses", "tensor_parallel_size", "certificate")
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    tensor_parallel_size: int
    certificate: bytes
    def __init__(self, addresses: _Optional[_Iterable[str]] = ..., tensor_parallel_size: _Optional[int] = ..., certificate: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "seed", "logprobs", "max_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "prompt_logprobs", "allowed_token_ids", "bad_words_token_ids")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    logprobs: int
    max_tokens: int
    min_tokens: int
    ignore_eos: bool
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_logprobs: int
    allowed_token_ids: bytes
    bad_words_token_ids: bytes
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., logprobs: _Optional[int] = ..., max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., ignore_eos: bool = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., prompt_logprobs: _Optional[int] = ..., allowed_token_ids: _Optional[bytes] = ..., bad_words_token_ids: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "id", "role", "pid", "model", "tokenizer_digest", "namespace", "max_len", "problem", "max_num_seqs", "http_port", "shares_cores", "features", "can_profile", "weights", "kv_namespace", "source", "first_role", "tensor_parallel_size", "pipeline_parallel_size", "choice", "revision", "text_digest", "adapters", "loads_adapters", "adapter_changes", "aliases")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    MAX_LEN_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    HTTP_PORT_FIELD_NUMBER: _ClassVar[int]
    SHARES_CORES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CAN_PROFILE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    KV_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROLE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TEXT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    LOADS_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_CHANGES_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    id: str
    role: str
    pid: int
    model: str
    tokenizer_digest: str
    namespace: str
    max_len: int
    problem: str
    max_num_seqs: int
    http_port: int
    shares_cores: bool
    features: _containers.RepeatedScalarFieldContainer[str]
    can_profile: bool
    weights: str
    kv_namespace: str
    source: Source
    first_role: str
    tensor_parallel_size: int
    pipeline_parallel_size: int
    choice: str
    revision: str
    text_digest: str
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    loads_adapters: bool
    adapter_changes: AdapterChanges
    aliases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol: _Optional[int] = ..., id: _Optional[str] = ..., role: _Optional[str] = ..., pid: _Optional[int] = ..., model: _Optional[str] = ..., tokenizer_digest: _Optional[str] = ..., namespace: _Optional[str] = ..., max_len: _Optional[int] = ..., problem: _Optional[str] = ..., max_num_seqs: _Optional[int] = ..., http_port: _Optional[int] = ..., shares_cores: bool = ..., features: _Optional[_Iterable[str]] = ..., can_profile: bool = ..., weights: _Optional[str] = ..., kv_namespace: _Optional[str] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., first_role: _Optional[str] = ..., tensor_parallel_size: _Optional[int] = ..., pipeline_parallel_size: _Optional[int] = ..., choice: _Optional[str] = ..., revision: _Optional[str] = ..., text_digest: _Optional[str] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., loads_adapters: bool = ..., adapter_changes: _Optional[_Union[AdapterChanges, _Mapping]] = ..., aliases: _Optional[_Iterable[str]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("running", "waiting", "kv_blocks_used", "kv_blocks_total", "prompt_tokens_computed", "prompt_tokens_loaded", "generated_tokens", "preemptions", "kv_load_failures", "kv_save_failures", "kernel_fallbacks", "prefix_cache_queries", "prefix_cache_hits", "recomputed_after_preemption", "recomputed_after_failed_load", "recomputed_as_missing", "kv_bytes_loaded", "kv_bytes_saved", "kv_bytes_pulled", "prompts", "prompt_seconds", "drafts", "draft_tokens", "accepted_draft_tokens", "queued_tokens", "seconds_per_token", "seconds_per_loaded_token", "store_failing", "step_seconds", "state", "streams", "loading_tokens", "seconds_per_pulled_token", "stream_seconds", "unreachable", "adapters", "finishes")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_USED_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_LOADED_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    KV_LOAD_FAILURES_FIELD_NUMBER: _ClassVar[int]
    KV_SAVE_FAILURES_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_QUERIES_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_AFTER_PREEMPTION_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_AFTER_FAILED_LOAD_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_AS_MISSING_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_LOADED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SAVED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_PULLED_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SECONDS_PER_LOADED_TOKEN_FIELD_NUMBER: _ClassVar[int]
    STORE_FAILING_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    LOADING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_PER_PULLED_TOKEN_FIELD_NUMBER: _ClassVar[int]
    STREAM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int
    prompt_tokens_computed: int
    prompt_tokens_loaded: int
    generated_tokens: int
    preemptions: int
    kv_load_failures: int
    kv_save_failures: int
    kernel_fallbacks: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    recomputed_after_preemption: int
    recomputed_after_failed_load: int
    recomputed_as_missing: int
    kv_bytes_loaded: int
    kv_bytes_saved: int
    kv_bytes_pulled: int
    prompts: int
    prompt_seconds: float
    drafts: int
    draft_tokens: int
    accepted_draft_tokens: int
    queued_tokens: int
    seconds_per_token: float
    seconds_per_loaded_token: float
    store_failing: bool
    step_seconds: float
    state: State
    streams: int
    loading_tokens: int
    seconds_per_pulled_token: float
    stream_seconds: float
    unreachable: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    finishes: bool
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_blocks_used: _Optional[int] = ..., kv_blocks_total: _Optional[int] = ..., prompt_tokens_computed: _Optional[int] = ..., prompt_tokens_loaded: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., kv_load_failures: _Optional[int] = ..., kv_save_failures: _Optional[int] = ..., kernel_fallbacks: _Optional[int] = ..., prefix_cache_queries: _Optional[int] = ..., prefix_cache_hits: _Optional[int] = ..., recomputed_after_preemption: _Optional[int] = ..., recomputed_after_failed_load: _Optional[int] = ..., recomputed_as_missing: _Optional[int] = ..., kv_bytes_loaded: _Optional[int] = ..., kv_bytes_saved: _Optional[int] = ..., kv_bytes_pulled: _Optional[int] = ..., prompts: _Optional[int] = ..., prompt_seconds: _Optional[float] = ..., drafts: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., accepted_draft_tokens: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., seconds_per_token: _Optional[float] = ..., seconds_per_loaded_token: _Optional[float] = ..., store_failing: bool = ..., step_seconds: _Optional[float] = ..., state: _Optional[_Union[State, str]] = ..., streams: _Optional[int] = ..., loading_tokens: _Optional[int] = ..., seconds_per_pulled_token: _Optional[float] = ..., stream_seconds: _Optional[float] = ..., unreachable: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[str]] = ..., finishes: bool = ...) -> None: ...

class CacheUpdate(_message.Message):
    __slots__ = ("number", "stored", "evicted")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    number: int
    stored: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., stored: _Optional[_Iterable[int]] = ..., evicted: _Optional[_Iterable[int]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("id", "refusal", "busy")
    ID_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    id: int
    refusal: Refusal
    busy: bool
    def __init__(self, id: _Optional[int] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., busy: bool = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("message", "param", "code")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PARAM_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    message: str
    param: str
    code: str
    def __init__(self, message: _Optional[str] = ..., param: _Optional[str] = ..., code: _Optional[str] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("id", "queue_seconds", "load_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    queue_seconds: float
    load_seconds: float
    def __init__(self, id: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., load_seconds: _Optional[float] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("id", "token_ids", "logprobs", "finish", "cached_tokens", "prompt_logprobs", "exact_finish", "computed_tokens", "pooled", "refusal")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EXACT_FINISH_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    finish: Finish
    cached_tokens: int
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    exact_finish: Finish
    computed_tokens: int
    pooled: bytes
    refusal: str
    def __init__(self, id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., finish: _Optional[_Union[Finish, str]] = ..., cached_tokens: _Optional[int] = ..., prompt_logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., exact_finish: _Optional[_Union[Finish, str]] = ..., computed_tokens: _Optional[int] = ..., pooled: _Optional[bytes] = ..., refusal: _Optional[str] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("logprob", "rank", "top_token_ids", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    rank: int
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., rank: _Optional[int] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
