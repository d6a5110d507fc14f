"""The mathematics of the hybrid model in plain NumPy, a token at a time and in float64."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def rms_norm(x, weight=1.0):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def delta_rule(queries, keys, values, log_decays, rates):
    """Each is [tokens, heads, dim], but `rates` [tokens, heads, 1]."""
    out = np.zeros(queries.shape)
    for head in range(queries.shape[1]):
        matrix = np.zeros((queries.shape[2],) * 2)
        for t, (key, value) in enumerate(zip(keys[:, head], values[:, head])):
            matrix = np.diag(np.exp(log_decays[t, head])) @ matrix
            matrix = matrix + rates[t, head] * np.outer(key, value - key @ matrix)
            out[t, head] = queries[t, head] @ matrix
    return out


def best_pools(query, weights, pool_keys, count):
    """One token's, in ascending order, from query [heads, dim] and the complete pools' keys."""
    scores = weights @ np.maximum(query @ pool_keys.T, 0)
    return sorted(sorted(range(len(pool_keys)), key=lambda pool: (-scores[pool], pool))[:count])


def visible_positions(pools, position, pool_size):
    tail = range((position + 1) // pool_size * pool_size, position + 1)
    return [*(pool * pool_size + i for pool in pools for i in range(pool_size)), *tail]


def hyper_connection(block, x, projection, bias, scales, iterations, epsilon):
    """One token's streams x [streams, width]."""
    n = len(x)
    raw = rms_norm(x.ravel()) @ projection
    read = sigmoid(raw[:n] * scales[0] + bias[:n]) + epsilon
    write = 2 * sigmoid(raw[n : 2 * n] * scales[1] + bias[n : 2 * n])
    mix = softmax((raw[2 * n :] * scales[2] + bias[2 * n :]).reshape(n, n)) + epsilon
    for axis in [0, *[1, 0] * (iterations - 1)]:
        mix = mix / (mix.sum(axis, keepdims=True) + epsilon)
    return np.outer(write, block(read @ x)) + mix.T @ x


class Weights:
    """A checkpoint's tensors under a prefix."""

    def __init__(self, tensors, prefix):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return self.tensors[self.prefix + name].astype(np.float64)

    def within(self, name):
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x):
        return rms_norm(x, self[f"{name}.weight"])


def indexer(w, text, x, query_latents):
    """Each token's pools."""
    size, dim = text["index_kpool"], text["index_head_dim"]
    keys = w.linear("wk", x)
    keys = (keys - keys.mean(-1, keepdims=True)) / np.sqrt(keys.var(-1, keepdims=True) + 1e-6)
    keys = keys * w["k_norm.weight"] + w["k_norm.bias"]
    gates = x @ w["index_kpool_compress_gate"].T
    keys, gates = (a[: len(x) // size * size].reshape(-1, size, dim) for a in (keys, gates))
    pool_keys = (softmax(gates + w["index_kpool_compress_ape"], axis=1) * keys).sum(1)
    queries = w.linear("wq_b", query_latents).reshape(len(x), -1, dim)
    weights, count = w.linear("weights_proj", x), text["index_topk"] // size
    return [
        best_pools(queries[t], weights[t], pool_keys[: (t + 1) // size], count)
        for t in range(len(x))
    ]


def latent_attention(w, text, x):
    """With the latents expanded into each head's keys and values."""
    heads, dim = text["num_attention_heads"], text["qk_nope_head_dim"]
    query_latents = w.norm("q_a_layernorm", w.linear("q_a_proj", x))
    queries = w.linear("q_b_proj", query_latents).reshape(len(x), heads, dim)
    latents = w.norm("kv_a_layernorm", w.linear("kv_a_proj_with_mqa", x))
    keys, values = np.split(w.linear("kv_b_proj", latents).reshape(len(x), heads, -1), [dim], -1)
    out = []
    for t, pools in enumerate(indexer(w.within("indexer"), text, x, query_latents)):
        seen = visible_positions(pools, t, text["index_kpool"])
        shares = softmax(np.einsum("hd,khd->hk", queries[t], keys[seen]) / dim**0.5)
        out.append(np.einsum("hk,khd->hd", shares, values[seen]).ravel())
    return w.linear("o_proj", np.array(out))


def experts(w, text, x):
    """One token's."""
    limit = text["swiglu_limit"]

    def mlp(name):
        gate = np.minimum(w.linear(f"{name}.gate_proj", x), limit)
        up = np.clip(w.linear(f"{name}.up_proj", x), -limit, limit)
        return w.linear(f"{name}.down_proj", gate * sigmoid(gate) * up)

    scores = sigmoid(w.linear("gate", x))
    best = np.argsort(-(scores + w["gate.e_score_correction_bias"]))[: text["num_experts_per_tok"]]
    routed = sum(scores[i] * mlp(f"experts.{i}") for i in best) / scores[best].sum()
    return mlp("shared_experts") + text["routed_scaling_factor"] * routed


def predictor(w, text, embedded, hidden):
    x = w.linear("eh_proj", np.hstack([w.norm("enorm", embedded), w.norm("hnorm", hidden)]))
    x = x + latent_attention(w.within("self_attn"), text, w.norm("input_layernorm", x))
    rows = w.norm("post_attention_layernorm", x)
    x = x + np.array([experts(w.within("mlp"), text, row) for row in rows])
    return w.norm("shared_head.norm", x)
