"""The layers that families share.

Modules are built empty: a weight holds only its shape until it is loaded. A weight's path in the
module is its name in a Hugging Face checkpoint. Activations are `[..., tokens, width]`.
A device may hold only a part of each `Axis`, so layers take such sizes from their arrays.
"""

from jaxbatch.layers.attention import Attention, layer_window
from jaxbatch.layers.decoder import DecoderLayer
from jaxbatch.layers.linear import Linear
from jaxbatch.layers.mlp import GatedMLP
from jaxbatch.layers.norm import RMSNorm

__all__ = ["Attention", "DecoderLayer", "GatedMLP", "Linear", "RMSNorm", "layer_window"]
