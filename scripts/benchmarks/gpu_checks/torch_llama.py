"""A baseline in PyTorch: a Llama with merged matrices, whose decode step is one CUDA graph.

It serves one fixed batch, with no scheduler and no pages, so the host costs it next to nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


class GraphedLlama:
    def __init__(self, config: dict[str, Any], device: str) -> None:
        def matrix(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)

        width, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.dim, self.device = dim, device
        qkv = (self.heads + 2 * self.kv_heads) * dim
        shapes = (qkv, width), (width, self.heads * dim), (2 * inner, width), (width, inner)
        self.layers = [[matrix(*s) for s in shapes] for _ in range(config["num_hidden_layers"])]
        self.embedding, self.head = (matrix(config["vocab_size"], width) for _ in range(2))
        self.gain = torch.ones(width, dtype=torch.bfloat16, device=device)
        frequencies = config["rope_theta"] ** -(torch.arange(0, dim, 2, device=device) / dim)
        positions = torch.arange(config["max_position_embeddings"], device=device)
        angles = positions[:, None] * frequencies
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).bfloat16()
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).bfloat16()
        self._batches: dict[tuple[int, int], tuple[Any, ...]] = {}

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=self.device)
        count, size = ids.shape
        if (key := (count, size + length)) not in self._batches:
            self._batches.clear()  # one cache at a time
            self._batches[key] = self._prepare(*key)
        cache, tokens, position, decode = self._batches[key]
        tokens.copy_(self.forward(ids, torch.arange(size, device=self.device), cache))
        position.fill_(size)
        output = [tokens.clone()]
        for _ in range(length - 1):
            decode()
            output.append(tokens.clone())
        return torch.cat(output, 1).tolist()

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        """The next tokens [batch, 1], after whole prompts or after one more token each."""
        (count, size), x = ids.shape, self.embedding[ids.flatten()]
        cos, sin = self.cos[positions], self.sin[positions]
        hidden = torch.arange(cache.shape[4], device=self.device) > positions[:, None]
        mask = torch.zeros_like(hidden, dtype=x.dtype).masked_fill_(hidden, -torch.inf)
        for (qkv, out, gate_up, down), (keys, values) in zip(self.layers, cache):
            heads = (self._norm(x) @ qkv.T).view(count, size, -1, self.dim).transpose(1, 2)
            both, v = heads.split([self.heads + self.kv_heads, self.kv_heads], 1)
            both = torch.addcmul(both * cos, both.roll(self.dim // 2, -1), sin)
            q, k = both.split([self.heads, self.kv_heads], 1)
            keys.index_copy_(2, positions, k)
            values.index_copy_(2, positions, v)
            attend = functional.scaled_dot_product_attention
            if size > 1:
                mixed = attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            else:  # a group's heads are the rows of one query, so that KV is read once
                mixed = attend(q.reshape(count, self.kv_heads, -1, self.dim), keys, values, mask)
            x.addmm_(mixed.reshape(count * size, -1), out.T)
            gate, up = (self._norm(x) @ gate_up.T).chunk(2, 1)
            x.addmm_(functional.silu(gate) * up, down.T)
        return (self._norm(x.view(count, size, -1)[:, -1]) @ self.head.T).argmax(1, keepdim=True)

    def _norm(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.gain.shape, self.gain, 1e-5)

    def _prepare(self, count: int, length: int) -> tuple[Any, ...]:
        shape = len(self.layers), 2, count, self.kv_heads, -(-length // 16) * 16, self.dim
        cache = torch.zeros(shape, dtype=torch.bfloat16, device=self.device)
        tokens = torch.zeros(count, 1, dtype=torch.int64, device=self.device)
        position = torch.zeros(1, dtype=torch.int64, device=self.device)

        def decode() -> None:
            tokens.copy_(self.forward(tokens, position, cache))
            position.add_(1)

        return cache, tokens, position, _graphed(decode) if self.device == "cuda" else decode


def _graphed(step: Callable[[], None]) -> Callable[[], None]:
    """Libraries set themselves up in a first run, which must be on a side stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return graph.replay
