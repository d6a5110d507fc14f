# SmolLM2-1.7B, with SmolLM2-135M drafting for it.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
max_model_len: 2048
speculative_config:
  method: draft_model
  model: HuggingFaceTB/SmolLM2-135M-Instruct
