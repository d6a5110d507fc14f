# Qwen3 stretched to four times its trained length with YaRN.
model: Qwen/Qwen3-8B
dtype: bfloat16
max_model_len: 131072
max_num_seqs: 32
hf_overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
