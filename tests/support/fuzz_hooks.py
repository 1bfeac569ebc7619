"""A wholly random body is refused at its first field. So most bodies here are sound ones with one random field."""

import zlib

import schemathesis

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8}
SOUND = {
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a", "max_output_tokens": 8},
    "/v1/responses/input_tokens": {"input": "a"},
    "/detokenize": {"tokens": [5]},
    "/v1/embeddings": {"input": "a"},
    **{path: {"text_1": "a", "text_2": ["b", "c"]} for path in ("/score", "/v1/score")},
    **{path: {"query": "a", "documents": ["b", "c"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
}


@schemathesis.hook
def map_body(context, body):
    number = zlib.crc32(ascii(body).encode())
    if not isinstance(body, dict) or not body or number % 4 == 0:
        return body
    key = list(body)[number // 4 % len(body)]
    return SOUND.get(context.operation.path, CHAT) | {key: body[key]}
