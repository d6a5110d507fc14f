# Two hosts of eight 80 GB cards: a stage on each. See docs/multi-host.md.
# The model is gated, and large: convert it once, to a folder that both hosts can read.
model: meta-llama/Llama-3.1-405B-Instruct
dtype: bfloat16
max_model_len: 16384
max_num_seqs: 256
pipeline_parallel_size: 2
tensor_parallel_size: 8
