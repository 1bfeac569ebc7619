"""GLM-4.5 to 4.7: DeepSeek-V3's experts under plain attention, whose rope turns half of each head."""

from baton.layers.attention import Attention, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.models.deepseek_v3 import DeepseekV3Layer
from baton.models.llama import Llama


class Glm4MoeLayer(DeepseekV3Layer):
    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        settings = build.config.settings
        return Attention(build, name, index, qkv_bias=settings["attention_bias"], qk_norm=settings["use_qk_norm"])


class Glm4Moe(Llama):
    layer_class = Glm4MoeLayer
