"""In the manner of lm-evaluation-harness: it scores continuations, and generates until a stop."""

import sys

import vllm
from vllm import LLM, SamplingParams, TokensPrompt

assert vllm.__version__
model = LLM(
    model=sys.argv[1],
    gpu_memory_utilization=0.9,
    revision=None,
    dtype="auto",
    tokenizer=None,
    tokenizer_mode="auto",
    tokenizer_revision=None,
    trust_remote_code=False,
    tensor_parallel_size=1,
    max_model_len=64,
    max_num_seqs=None,
    swap_space=4,
    quantization=None,
    seed=1234,
    enable_lora=False,
    max_lora_rank=16,
)
tokenizer, limit = model.get_tokenizer(), model.llm_engine.model_config.max_model_len


def generate(requests, params):
    prompts = [TokensPrompt(prompt_token_ids=request) for request in requests]
    return model.generate(prompts, sampling_params=params, use_tqdm=False, lora_request=None)


def loglikelihoods(windows):
    params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    for window, output in zip(windows, generate(windows, params)):
        entries = output.prompt_logprobs[1:]
        assert len(entries) == len(window) - 1
        yield sum(entry[token].logprob for token, entry in zip(window[1:], entries))


text = tokenizer.encode("Long texts are scored in windows. " * 9, add_special_tokens=False)
long, short = loglikelihoods([text[:limit], text[:9]])
assert long < short < 0

until = ["\n\n", tokenizer.decode(tokenizer.eos_token_id)]
shown = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
(output,) = generate([text[:9]], [SamplingParams(max_tokens=8, stop=until, temperature=0, **shown)])
assert not any(stop in output.outputs[0].text for stop in until)
