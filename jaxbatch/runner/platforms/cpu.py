"""Has a CPU hold large matrices as [outputs, inputs], which its kernel for few rows needs."""

import math
from dataclasses import replace

from flax import nnx

from jaxbatch.layers.linear import Linear
from jaxbatch.models.causal_lm import CausalLM

SMALLEST = 1 << 16  # entries; a smaller matrix would not repay the kernel's compilation


def hold_by_output(described: CausalLM) -> None:
    """Only the devices' blocks change. Weights are still read and given in the model's layout."""
    for _, module in nnx.iter_modules(described):
        if isinstance(module, Linear) and module.weight_scale_inv is None:
            tensor = module.weight.get_value()
            if math.prod(tensor.shape) >= SMALLEST:
                module.weight.set_value(replace(tensor, by_output=True))
                module.by_output = True
