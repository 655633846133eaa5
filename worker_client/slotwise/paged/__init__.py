"""A small PyTorch worker that runs a Hugging Face model only from plans."""
