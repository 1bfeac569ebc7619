import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

from baton import SamplingParams
from baton.core.parallel import Split
from baton.core.request import Adapter, Finish, Image, Output, Request, Source, TokenLogprobs
from baton.core.sampling_params import WORKER_FIELDS
from baton.rpc import convert, worker_pb2
from baton.rpc.features import FEATURES, features_offered, features_used

ROOT = Path(__file__).parents[2]


def test_the_stubs_match_the_proto(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, "proto/baton/rpc/worker.proto"]
    subprocess.run(command, cwd=ROOT, check=True)
    for name in ("worker_pb2.py", "worker_pb2.pyi", "worker_pb2_grpc.py"):
        assert (tmp_path / "baton/rpc" / name).read_text() == (ROOT / "baton/rpc" / name).read_text(), (
            "run `make proto`"
        )


def test_the_wire_has_every_field_that_is_not_marked_as_the_edges():
    assert {field.name for field in WORKER_FIELDS} == set(worker_pb2.Sampling.DESCRIPTOR.fields_by_name)
    assert {field.name for field in fields(Request)} == set(worker_pb2.Submit.DESCRIPTOR.fields_by_name) - {
        "may_refuse"
    }


def test_requests_survive_the_wire():
    params = SamplingParams(temperature=0.1, top_k=-1, seed=2**64 - 1, logit_bias={5: -0.3}, stop_token_ids=[7])
    listed = replace(params, allowed_token_ids=[8, 0, 70000], bad_words_token_ids=[[0], [3, 0, 4]])
    for each in (replace(params, logprobs=0), replace(params, max_tokens=None), listed, SamplingParams(seed=0)):
        request = Request(id=3, token_ids=[1, 2], prompt_len=1, params=each, priority=-4, cache_salt="é", hand_off=True)
        assert convert.request_from_wire(convert.request_to_wire(request)) == request
    pulled = replace(request, lease=True, load_only=True, source=Source(("a:1", "[::1]:2") * 2, Split(2, 2), b"\xff"))
    assert convert.request_from_wire(convert.request_to_wire(pulled)) == pulled
    image = Image(b"file", b"digest", ((0, 1), (1, 2)), (3, 4))
    whole = replace(request, adapter=Adapter("a", "digest", "path"), images=(image,), pooling=True, second_text=1)
    assert convert.request_from_wire(convert.request_to_wire(whole)) == whole


def test_each_field_reaches_a_worker_and_is_a_feature_only_when_it_is_set():
    values = {"logit_bias": {1: 2}, "stop_token_ids": [1], "allowed_token_ids": [1], "bad_words_token_ids": [[1]]}
    values |= {"temperature": 0.5, "top_p": 0.5, "repetition_penalty": 0.5, "ignore_eos": True}
    plain = Request(id=0, token_ids=[1], prompt_len=1, params=SamplingParams(seed=0))
    assert features_used(plain) == {"seed"}
    for field in WORKER_FIELDS:
        request = replace(plain, params=replace(plain.params, **{field.name: values.get(field.name, 1)}))
        assert convert.request_from_wire(convert.request_to_wire(request)) == request
        assert features_used(request) == {"seed", field.name}


def test_a_worker_that_lists_no_features_lacks_those_since_the_first_release():
    assert FEATURES - features_offered(worker_pb2.Hello()) == {
        "allowed_token_ids",
        "bad_words_token_ids",
        "large_grammars",
        *("lease", "source", "load_only"),
        *("adapter", "images", "pooling", "second_text"),
    }


def test_outputs_survive_the_wire():
    logprobs = [TokenLogprobs(-0.5, 2, [(1, -0.25), (4, float("-inf"))]), TokenLogprobs(-2, 1, [])]
    for finish in (None, *Finish):
        output = Output(9, [4], logprobs[:1], finish, 32)
        assert convert.output_from_wire(convert.output_to_wire(output, 9)) == output
    scores = convert.output_from_wire(convert.output_to_wire(Output(9, prompt_logprobs=logprobs), 9)).prompt_logprobs
    assert (list(scores), list(scores[1:]), scores[-1]) == (logprobs, logprobs[1:], logprobs[1])


def test_a_router_of_the_first_release_knows_every_finish_that_it_is_sent():
    finishes = set(Finish) - {Finish.LOADED, Finish.REFUSED}  # it sends no load alone, no adapter and no image
    assert {convert.output_to_wire(Output(9, finish=finish), 9).finish for finish in finishes} == set(range(1, 7))
