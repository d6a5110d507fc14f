# One 80 GB Hopper card. The model is gated: log in to the Hugging Face hub first.
model: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
max_model_len: 16384
max_num_seqs: 256
max_num_batched_tokens: 4096
