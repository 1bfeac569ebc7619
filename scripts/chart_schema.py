"""Print helm/baton/values.schema.json. What it says of flags comes from the settings' own declarations."""

import json
from dataclasses import fields
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

from baton.config.engine import EngineConfig, ModelChoice, flag
from baton.config.logs import LogConfig
from baton.config.values import COUNTS
from baton.core.errors import BatonError
from baton.worker.config import WorkerConfig
from baton_kvstore.config import KVStoreConfig
from baton_router.config import EACH_MODELS, MODELS_OWN, RouterConfig

# The chart sets these itself, or cannot serve with them: a kubelet's gRPC probe does not speak TLS.
NOT_FOR_USERS = {
    *("port", "http_port", "device", "kv", "kv_port", "worker_id", "memory_size", "tensor_parallel_size"),
    *("pipeline_parallel_size", "api_key", "worker_secret", "secret", "tls_cert", "tls_key"),
    *("nnodes", "node_rank", "master_addr", "master_port", "disk_path", "disk_size"),
    *("model", "revision", "served_model_name", "tokenizer", "tokenizer_revision", "hf_overrides", "download_dir"),
}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}

TEXT, SWITCH, MAP = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
TEXTS = {"type": ["string", "array"], "items": TEXT}
LABELS = MAP | {"additionalProperties": TEXT}
NAME = TEXT | {"pattern": "^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?$", "maxLength": 253}
# Helm's --set makes a string of every fraction.
ABOVE_ZERO = {"type": ["number", "string"], "exclusiveMinimum": 0, "pattern": r"^(\d*[1-9]\d*\.\d+|\d*\.\d*[1-9]\d*)$"}
SHARE = r"^(0?\.\d*[1-9]\d*|1\.0+)$"


def whole(minimum, *, optional=False):
    return {"type": ["integer", "null"] if optional else "integer", "minimum": minimum}


def list_of(items):
    return {"type": "array", "items": items}


def one_of(*choices):
    return {"enum": list(choices)}


def record(**properties):
    """Helm drops a key that is set to null, which the templates could not bear unless it is optional."""
    required = [name for name, schema in properties.items() if "null" not in schema.get("type", "")]
    return MAP | {"additionalProperties": False, "required": required, "properties": properties}


def loose(**properties):
    return record(**properties) | {"required": []}


def extended(schema, **later):
    """`helm upgrade --reuse-values` gives no default to a value that the last release lacked, so none is required."""
    return schema | {"properties": schema["properties"] | later}


WORKER_FLAGS, POOL = {"$ref": "#/definitions/workerFlags"}, {"$ref": "#/definitions/pool"}
DECODE = {"properties": {"minReplicas": whole(1), "enabled": one_of(True)}}
SHM_SIZE = TEXT | {"pattern": "^([1-9][0-9]*[KMGT]i)?$"}
VOLUME = loose(existingClaim=NAME, hostPath=TEXT | {"pattern": "^(/.*)?$"})
ACCOUNT = loose(name=NAME, annotations=LABELS)
MODEL = {
    "model": TEXT | {"minLength": 1},
    "revision": TEXT,
    "servedModelName": TEXTS,
    "device": one_of("cuda", "cpu"),
    "gpuResource": TEXT | {"pattern": "^[a-z0-9.-]+/[A-Za-z0-9._-]+$"},
}
MODEL_LATER = {"tokenizer": TEXT, "tokenizerRevision": TEXT, "hfOverrides": MAP, "modelSizeGiB": whole(0)}


def accepts(settings, name, value):
    try:
        settings(**{name: value})
    except BatonError:
        return False
    return True


def describe_flag(settings, name, hint):
    if get_origin(hint) in (Union, UnionType):
        kinds = [each for each in get_args(hint) if each is not NoneType]
        hint = kinds[0] if len(kinds) == 1 else None
    if get_origin(hint) is Literal:
        return one_of(*get_args(hint))
    if get_origin(hint) is tuple:
        return TEXTS
    schema = {"type": JSON_TYPES.get(hint, ["string", "object"])}
    # The settings check their own ranges, so they are asked where those end.
    if hint is int and not accepts(settings, name, -1):
        schema["minimum"] = next((value for value in range(3) if accepts(settings, name, value)), 0)
    if hint is float:
        schema = ABOVE_ZERO if accepts(settings, name, 1.01) else ABOVE_ZERO | {"maximum": 1, "pattern": SHARE}
    if name == "speculative_config":
        schema = {"type": ["string", "object"]}
    if flag(name) in COUNTS:
        schema |= {"type": ["integer", "string"], "pattern": r"^\d+((\.\d+)?[kmgKMG])?$"}
    if name == "max_model_len":
        schema = {"anyOf": [schema, one_of("auto", -1)]}
    return schema


def flags(*all_settings):
    properties = {
        field.name.replace("_", "-"): describe_flag(settings, field.name, get_type_hints(settings)[field.name])
        for settings in (*all_settings, LogConfig)
        for field in fields(settings)
        if field.init and field.name not in NOT_FOR_USERS
    }
    return loose(**properties)


def component(**own):
    schema = record(
        **own,
        resources=loose(requests={"type": ["object", "null"]}, limits=MAP, claims=list_of(MAP)),
        env=list_of(record(name=TEXT, value=TEXT, valueFrom=MAP) | {"required": ["name"]}),
        podAnnotations=LABELS,
        nodeSelector=LABELS,
        tolerations=list_of(MAP),
        affinity=MAP,
        priorityClassName=NAME,
    )
    lists = dict.fromkeys(["initContainers", "topologySpreadConstraints"], list_of(MAP))
    return extended(schema, podLabels=LABELS, securityContext=MAP, **lists)


def pool():
    schema = component(
        replicas=whole(0),
        minReplicas=whole(0),
        maxReplicas=whole(1, optional=True),
        tensorParallelSize=whole(1),
        pipelineParallelSize=whole(1),
        flags=WORKER_FLAGS,
        runtimeClassName=NAME,
    )
    return extended(schema, enabled=SWITCH, nnodes=whole(1) | {"maximum": 99}, strategy=MAP, schedulerName=NAME)


def further_models():
    own = {name.replace("_", "-") for name in (*MODELS_OWN, *EACH_MODELS)}
    model = loose(
        **MODEL,
        **MODEL_LATER,
        workers=loose(flags=WORKER_FLAGS, shmSize=SHM_SIZE),
        router=loose(
            flags=loose(**{name: schema for name, schema in flags(RouterConfig)["properties"].items() if name in own})
        ),
        autoscaler=loose(enabled=SWITCH, gpuBudget=whole(1, optional=True)),
        prefill=POOL,
        decode={"allOf": [POOL, DECODE]},
    )
    keys = {"pattern": "^[a-z]([a-z0-9-]{0,28}[a-z0-9])?$"}
    return MAP | {"propertyNames": keys, "additionalProperties": model | {"required": ["model"]}}


def values():
    definitions = {"workerFlags": flags(WorkerConfig, EngineConfig, ModelChoice), "pool": pool() | {"required": []}}
    whole_pool = {"required": pool()["required"]}
    image = record(
        registry=TEXT | {"pattern": "^([A-Za-z0-9][A-Za-z0-9._-]*(:[0-9]+)?(/[a-z0-9._-]+)*/?)?$"},
        tag=TEXT | {"pattern": "^([A-Za-z0-9_][A-Za-z0-9._-]*)?$"},
        pullPolicy=one_of("Always", "IfNotPresent", "Never"),
        pullSecrets=list_of(NAME),
    )
    digests = dict.fromkeys(["slim", "worker", "worker-cpu"], TEXT | {"pattern": "^(sha256:[0-9a-f]{64})?$"})
    workers = record(flags=WORKER_FLAGS, shmSize=SHM_SIZE, startupSeconds=whole(10), standInSeconds=whole(0))
    router = component(replicas=whole(1), flags=flags(RouterConfig))
    kvstore = component(replicas=whole(1), memoryGiB=whole(1), flags=flags(KVStoreConfig))
    service = record(type=one_of("ClusterIP", "NodePort", "LoadBalancer"), annotations=LABELS)
    schema = record(
        **MODEL,
        image=extended(image, digests=loose(**digests)),
        existingSecret=NAME,
        requireApiKey=SWITCH,
        hfTokenSecret=NAME,
        cache=VOLUME,
        store=record(
            type=one_of("kvstore", "volume", "external"),
            existingClaim=NAME,
            maxSizeGiB=whole(1),
            url=TEXT | {"pattern": "^((rediss?|lmcache|baton)://.+)?$"},
            urlSecret=NAME,
        ),
        targets=record(ttft=ABOVE_ZERO, tpot=ABOVE_ZERO),
        autoscaler=record(
            enabled=SWITCH,
            gpuBudget=whole(1, optional=True),
            periodSeconds=whole(1),
            scaleDownDelaySeconds=whole(0),
            manualHoldSeconds=whole(0),
        ),
        workers=extended(workers, serviceAccount=ACCOUNT),
        prefill={"allOf": [POOL, whole_pool]},
        decode={"allOf": [POOL, whole_pool, DECODE]},
        router=extended(router, strategy=MAP, serviceAccount=ACCOUNT),
        kvstore=extended(kvstore, disk=loose(sizeGiB=whole(0), storageClassName=NAME)),
        extraVolumes=list_of(MAP),
        extraVolumeMounts=list_of(MAP),
        podSecurityContext=MAP,
        service=extended(service, port=whole(1) | {"maximum": 65535}),
        ingress=record(enabled=SWITCH, className=NAME, host=TEXT, tlsSecret=NAME, annotations=LABELS),
        httpRoute=record(enabled=SWITCH, parentRefs=list_of(MAP), hostnames=list_of(TEXT)),
        networkPolicy=record(enabled=SWITCH, clients=list_of(MAP)),
        monitoring=record(podMonitor=SWITCH, alerts=SWITCH, dashboards=SWITCH, labels=LABELS),
    )
    schema = extended(schema, **MODEL_LATER, gitops=SWITCH, weights=VOLUME, adapters=VOLUME, commonLabels=LABELS)
    schema = extended(schema, models=further_models(), **{"global": MAP})  # Helm adds the last to a subchart
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "definitions": definitions}


if __name__ == "__main__":
    print(json.dumps(values(), indent=1))
