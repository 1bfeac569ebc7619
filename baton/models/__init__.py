"""Model families, written in the operations of `baton.kernels`."""

from baton.checkpoint.files import Checkpoint
from baton.kernels.interface import Ops
from baton.models.decoder import Decoder
from baton.models.gpt2 import Gpt2
from baton.models.llama import Llama
from baton.models.mistral import Mistral
from baton.models.peers import ALONE, Peers
from baton.models.qwen2 import Qwen2
from baton.models.qwen3 import Qwen3
from baton.models.qwen3_moe import Qwen3Moe
from baton.models.weights import DummyWeights, StoredWeights, Weights

ARCHITECTURES: dict[str, type[Decoder]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "GPT2LMHeadModel": Gpt2,
}


def load_model(checkpoint: Checkpoint, ops: Ops, peers: Peers = ALONE, *, dummy: bool = False) -> Decoder:
    config = checkpoint.config
    return ARCHITECTURES[config.architecture](config, open_weights(checkpoint, dummy=dummy), ops, peers)


def open_weights(checkpoint: Checkpoint, *, dummy: bool) -> Weights:
    config = checkpoint.config
    return DummyWeights(config.dtype, config.fp8) if dummy else StoredWeights(checkpoint.weight_files, config.fp8)
