"""In the manner of open-r1: many samples for each problem of a dataset, to find its pass rate."""

import sys

from transformers import AutoTokenizer
from vllm import LLM, SamplingParams

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
llm = LLM(
    model=sys.argv[1],
    revision="main",
    trust_remote_code=True,
    dtype="half",
    block_size=16,
    cpu_offload_gb=0,
    max_model_len=128,
    max_num_seqs=4,
)
params = SamplingParams(
    n=16, best_of=16, temperature=1.0, top_p=0.95, max_tokens=5, seed=0, bad_words=["7"]
)
problems = [{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in (1, 2)]
prompts = [
    tokenizer.apply_chat_template(
        [{"role": "user", "content": problem["question"]}],
        tokenize=False,
        add_generation_prompt=True,
    )
    for problem in problems
]
for problem, output in zip(problems, llm.generate(prompts, sampling_params=params, use_tqdm=False)):
    texts = [sample.text for sample in output.outputs]
    assert len(texts) == 16 and len(set(texts)) > 8 and "7" not in "".join(texts)
    print(sum(problem["answer"] in text for text in texts) / len(texts))
