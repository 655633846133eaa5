"""One batch with its tokens end to end, as vLLM runs it."""
