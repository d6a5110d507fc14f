# Two stages, on two devices of one process or one device in each of two. See scripts/tools/spawn.py.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_model_len: 4096
pipeline_parallel_size: 2
