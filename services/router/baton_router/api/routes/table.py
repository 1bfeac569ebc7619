"""Each route that takes a body."""

from baton_router.api.plan import PlannedBody
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.completions import CompletionBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.api.routes.pooling import EmbeddingsBody, PoolingBody, RerankBody, ScoreBody
from baton_router.api.routes.responses import InputTokensBody, ResponsesBody
from baton_router.api.routes.tokens import CountTokensBody, DetokenizeBody, TokenizeBody

GENERATING: dict[str, type[PlannedBody | PoolingBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    **dict.fromkeys(("/v1/score", "/score"), ScoreBody),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
}
TOKENIZING: dict[str, type[TokenizeBody | DetokenizeBody | CountTokensBody | InputTokensBody]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/responses/input_tokens": InputTokensBody,
    "/v1/messages/count_tokens": CountTokensBody,
}
