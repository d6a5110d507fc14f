import os
from contextlib import contextmanager
from unittest.mock import patch

import jax
import numpy as np

from jaxbatch import SamplingParams
from jaxbatch.errors import RequestFailed


def ids(prompt):
    return {"prompt_token_ids": prompt}


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **{"ignore_eos": True} | options)


def mesh(stages=1, tensor=1, data=1):
    return {
        "pipeline_parallel_size": stages,
        "tensor_parallel_size": tensor,
        "data_parallel_size": data,
    }


@contextmanager
def configured(**options):
    """Sets JAX's options, in all threads and in the processes that are started meanwhile."""
    before = {name: jax.config.values[name] for name in options}
    with patch.dict(os.environ, {name.upper(): str(value) for name, value in options.items()}):
        try:
            for name, value in options.items():
                jax.config.update(name, value)
            yield
        finally:
            for name, value in before.items():
                jax.config.update(name, value)


def run(llm, prompts, params):
    return llm.generate([ids(prompt) for prompt in prompts], params, use_tqdm=False)


def nans_let_in():
    """So that a weight can stand for an activation that has overflowed."""
    return patch("jaxbatch.loader.safetensors_files.refuse_non_finite", lambda name, array: array)


def run_or_fail(llm, prompts, params):
    """Together, as `run` does. None for a request whose logits are not finite."""
    handles = llm._engine.submit(llm._check([ids(prompt) for prompt in prompts], params))
    results = []
    for handle in handles:
        try:
            results.append(handle.result())
        except RequestFailed as error:
            assert "NaN" in str(error)
            results.append(None)
    return results


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def chosen(tokens, entries):
    """The logprob of each token in its entry."""
    assert len(tokens) == len(entries)
    return [entry[token].logprob for token, entry in zip(tokens, entries)]


def prompt_logprobs(result):
    assert result.prompt_logprobs[0] is None
    return chosen(result.prompt_token_ids[1:], result.prompt_logprobs[1:])


def bfloat16_error_ratio(llm, cases):
    """How far teacher-forced logprobs stray from float32's, over how far transformers' do."""
    results = run(llm, [c["prompt"] + c["greedy"] for c in cases], greedy(1, prompt_logprobs=0))
    exact = np.concatenate([case["logprobs"] for case in cases])
    theirs = np.concatenate([case["bfloat16_logprobs"] for case in cases])
    ours = np.concatenate([prompt_logprobs(result) for result in results])
    ratio = np.linalg.norm(ours - exact) / np.linalg.norm(theirs - exact)
    print(f"root-mean-square error {ratio:.2f} times transformers'")
    return ratio
