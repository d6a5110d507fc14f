"""In the manner of TRL and verl: a trainer shares its cards with the engine, and samples groups."""

import sys

from vllm import LLM, SamplingParams

llm = LLM(
    model=sys.argv[1],
    tensor_parallel_size=1,
    gpu_memory_utilization=0.3,
    max_num_seqs=4,
    max_model_len=96,
    max_num_batched_tokens=4096,
    distributed_executor_backend="external_launcher",
    seed=0,
    model_impl="vllm",
    enable_sleep_mode=True,
    logprobs_mode="processed_logprobs",
    disable_custom_all_reduce=True,
    disable_log_stats=True,
    enable_chunked_prefill=True,
    enable_prefix_caching=True,
    skip_tokenizer_init=False,
    load_format="safetensors",
    quantization=None,
)
llm.sleep(level=2)
params = SamplingParams(
    n=6,
    repetition_penalty=1.0,
    temperature=1.0,
    top_p=1.0,
    top_k=-1,
    min_p=0.0,
    max_tokens=6,
    truncate_prompt_tokens=70,
    logprobs=0,
    structured_outputs=None,
    include_stop_str_in_output=True,
    detokenize=False,
)
for step in range(2):
    llm.wake_up(tags=["weights"])
    llm.reset_prefix_cache()
    llm.wake_up(tags=["kv_cache"])
    (own := params.clone()).seed = step
    prompts = [{"prompt_token_ids": list(range(3, 99))}]
    (group,) = llm.generate(prompts=prompts, sampling_params=own, use_tqdm=False)
    assert (len(group.prompt_token_ids), group.num_cached_tokens, len(group.outputs)) == (70, 0, 6)
    for sample in group.outputs:
        logprobs = [next(iter(entry.values())).logprob for entry in sample.logprobs]
        assert len(logprobs) == len(sample.token_ids) and max(logprobs) <= 0
    llm.sleep(level=2)
