# A small chat model that runs well on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_model_len: 4096
