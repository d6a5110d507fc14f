"""From the last layer's output to tokens and logprobs."""
