# A pipeline over a link. First: jaxbatch worker --config THIS_FILE --listen 127.0.0.1:7100
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_model_len: 4096
workers: ["127.0.0.1:7100"]
