"""A rectangle for each group of prefills, then one for all decodes, as vllm-gaudi runs them."""
