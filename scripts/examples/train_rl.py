"""A whole RL loop to copy: grouped rollouts, a policy-gradient step, new weights, and again.

    scripts/run python scripts/examples/train_rl.py

The reward is the share of digits in an answer, which a model learns within a few rounds.
It needs optax. Each round prints a line of JSON.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxbatch import LLM, CausalLM, RequestOutput, SamplingParams, load_model

PROMPTS = ["The answer is", "I counted them, and got", "Pick anything:", "Today"]


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def as_batch(results: list[RequestOutput], max_tokens: int) -> dict[str, np.ndarray]:
    """A row for each sample, padded on the right. All but `tokens` are about the next token."""
    samples = [(result.prompt_token_ids, out) for result in results for out in result.outputs]
    shape = len(samples), max(len(prompt) for prompt, _ in samples) + max_tokens - 1
    tokens = np.zeros((shape[0], shape[1] + 1), np.int32)
    sampled, logprobs = np.zeros(shape, bool), np.zeros(shape, np.float32)
    for row, (prompt, out) in enumerate(samples):
        end = len(prompt) + len(out.token_ids)
        tokens[row, :end], own = prompt + out.token_ids, slice(len(prompt) - 1, end - 1)
        sampled[row, own] = True
        logprobs[row, own] = [entry[t].logprob for t, entry in zip(out.token_ids, out.logprobs)]
    rewards = np.array([[reward(out.text) for out in result.outputs] for result in results])
    # Each sample is judged against the others of its prompt.
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    return {
        "tokens": tokens,
        "sampled": sampled,
        "logprobs": logprobs,
        "rewards": rewards,
        "advantages": advantages.reshape(-1, 1),
    }


@nnx.jit
def train(model: CausalLM, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> jax.Array:
    """Returns the largest difference between the trainer's logprobs and the rollout's."""

    def loss(model: CausalLM) -> tuple[jax.Array, jax.Array]:
        tokens, sampled = batch["tokens"], batch["sampled"]
        own = -optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])
        gap = jnp.abs(own - batch["logprobs"]).max(where=sampled, initial=0)
        return -(own * batch["advantages"]).mean(where=sampled), gap

    gradients, gap = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()

    model = load_model(args.model)
    optimizer = nnx.Optimizer(model, optax.adam(args.learning_rate), wrt=nnx.Param)
    params = SamplingParams(n=8, max_tokens=8, logprobs=0)
    with LLM(args.model, dtype="float32", max_model_len=64, max_num_seqs=32) as llm:
        for number in range(args.rounds):
            batch = as_batch(llm.generate(PROMPTS, params, use_tqdm=False), params.max_tokens)
            llm.sleep()  # the trainer gets the KV's memory
            gap = train(model, optimizer, batch)
            llm.update_weights(model)
            llm.wake_up()
            report = {"round": number, "reward": batch["rewards"].mean(), "logprob_gap": float(gap)}
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
