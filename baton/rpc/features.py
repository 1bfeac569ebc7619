"""What a request uses and what a worker can do, by the names of fields. Protobuf drops an unknown one in silence."""

from dataclasses import MISSING, fields

from baton.core.request import Request
from baton.core.sampling_params import WORKER_FIELDS
from baton.rpc import worker_pb2 as pb

_REQUEST_FIELDS = [field for field in fields(Request) if field.default is not MISSING]

LARGE_GRAMMARS = "large_grammars"
"""The parser has the router's limits. Only running a grammar shows whether it needs them; without them it fails."""

FEATURES = frozenset(field.name for field in (*_REQUEST_FIELDS, *WORKER_FIELDS)) | {LARGE_GRAMMARS}
"""Those of this version's workers, less `Engine.lacks`."""

# Those of a worker that lists none. Nothing may ever be added here.
_FIRST_FEATURES = frozenset(
    {"priority", "cache_salt", "grammar", "log_id", "hand_off"}
    | {"temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
    | {"logit_bias", "seed", "logprobs", "prompt_logprobs", "max_tokens", "min_tokens", "ignore_eos", "stop_token_ids"}
)


def features_used(request: Request) -> frozenset[str]:
    """The fields that are not at their defaults. So a new field's default must be what an older worker does."""
    owners = (request, _REQUEST_FIELDS), (request.params, WORKER_FIELDS)
    return frozenset(each.name for owner, own in owners for each in own if getattr(owner, each.name) != each.default)


def features_offered(hello: pb.Hello) -> frozenset[str]:
    return frozenset(hello.features) or _FIRST_FEATURES
