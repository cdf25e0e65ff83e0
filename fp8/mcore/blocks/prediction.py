"""A layer of multi-token prediction: from a token's hidden state and the next token, to the one after that.

Megatron's own does not run without Transformer Engine in every version, and sends outside our links.
"""

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from fp8.mcore.blocks.block import LayerSettings
from fp8.mcore.blocks.layer import FusedLayer
from fp8.mcore.layers.norm import Norm


class PredictionLayer(TransformerLayer):
    """A usual layer, between a linear that joins its two inputs and a last norm of its own."""

    def __init__(self, *args: object, layer: LayerSettings, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        hidden = config.hidden_size
        self.enorm = Norm(config, hidden, config.layernorm_epsilon)
        self.hnorm = Norm(config, hidden, config.layernorm_epsilon)
        self.eh_proj = layer.whole()(
            2 * hidden, hidden, config=config, init_method=config.init_method, bias=False
        )
        self.final_layernorm = Norm(config, hidden, config.layernorm_epsilon)

    def forward(
        self, hidden_states: Tensor, *, embedded: Tensor, **kwargs: Tensor | None
    ) -> tuple[Tensor, None]:
        joined, _ = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden_states)], 2))
        output, _ = super().forward(joined, **kwargs)
        return self.final_layernorm(output), None


class FusedPredictionLayer(PredictionLayer, FusedLayer):  # type: ignore[misc]
    pass
