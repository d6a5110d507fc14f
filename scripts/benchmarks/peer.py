"""One peer engine, driven by `benchmark.py`. Runs in the peers' own environment.

Usage: peer.py {transformers|openvino} MODEL

Reads one workload a line from standard input, as JSON, and answers each with its time in seconds.
Every peer computes in float32, greedily, with EOS ignored and no prefix cache.
"""

import json
import sys
import time
from collections.abc import Callable

MAX_SEQUENCES = 32

Workload = list[tuple[list[int], int]]  # prompt token ids, output length


def transformers_peer(model_name: str) -> Callable[[Workload], None]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).eval()

    def run(workload: Workload) -> None:
        for start in range(0, len(workload), MAX_SEQUENCES):
            batch = workload[start : start + MAX_SEQUENCES]
            width = max(len(prompt) for prompt, _ in batch)
            length = max(length for _, length in batch)
            ids = torch.tensor([[0] * (width - len(p)) + p for p, _ in batch])
            mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p, _ in batch])
            with torch.inference_mode():
                out = model.generate(
                    ids,
                    attention_mask=mask,
                    do_sample=False,
                    min_new_tokens=length,
                    max_new_tokens=length,
                    pad_token_id=0,
                )
            assert out.shape[1] == width + length

    return run


def openvino_peer(folder: str) -> Callable[[Workload], None]:
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 256
    scheduler.max_num_seqs = MAX_SEQUENCES
    scheduler.cache_size = 1
    scheduler.enable_prefix_caching = False
    properties = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def run(workload: Workload) -> None:
        waiting, running = list(enumerate(workload))[::-1], []
        while waiting or running:
            # Its scheduler ignores max_num_seqs when it chunks prompts, so the limit is kept here.
            while waiting and len(running) < MAX_SEQUENCES:
                number, (prompt, length) = waiting.pop()
                config = genai.GenerationConfig(max_new_tokens=length, ignore_eos=True)
                ids = openvino.Tensor(np.array([prompt], np.int64))
                running.append((pipeline.add_request(number, ids, config), length))
            pipeline.step()
            for handle, length in list(running):
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    assert len(handle.read_all()[0].generated_ids) == length
                    running.remove((handle, length))

    return run


def main() -> None:
    name, model = sys.argv[1:]
    run = {"transformers": transformers_peer, "openvino": openvino_peer}[name](model)
    for line in sys.stdin:
        workload = json.loads(line)
        start = time.perf_counter()
        run(workload)
        print(f"seconds {time.perf_counter() - start}", flush=True)


if __name__ == "__main__":
    main()
