"""Prompts of mixed length, and what transformers alone makes of them."""

import os
from functools import cache
from importlib.util import find_spec

import pytest

from tests.commands import REQUIRED

# SLOTWISE_TEST_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct takes several times as long.
MODEL = os.environ.get("SLOTWISE_TEST_MODEL", "distilbert/distilgpt2")
MAX_TOKENS = 8
needs_transformers = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")) and not REQUIRED, reason="needs the paged extra"
)

_SHARED = "The harbour master kept a ledger of every ship that came in after dark, and on the last page of it he wrote"
PROMPTS = [
    "Rain",
    f"{_SHARED} the names of",
    "One, two, three, four, five, six,",
    f"{_SHARED} a warning to whoever came after him:",
    "The capital of France is",
    "To bake bread you need flour, water, salt and yeast. Mix them, knead the dough for ten minutes, leave it in a "
    "warm place until it has doubled, shape it, and heat the oven as far as it will go. Then",
    "def add(a, b):",
    _SHARED,
    "My sister",
    "On Monday the council voted to close the old bridge, because",
    "Seven is",
    f"{_SHARED} nothing, for",
    "The train to the coast left at noon, and by evening we could see",
    "Cats and dogs",
    "She opened the letter and began to",
    "In winter the lake freezes, and the children of the village",
]


def load(name=MODEL):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # Idle threads spin, and the tests share their cores.
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@cache
def prompt_ids():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)(PROMPTS).input_ids


def greedy(module, prompts, max_tokens):
    """By `generate`, with the model's own attention and cache, and no stop at an end of text."""
    import torch

    width = max(map(len, prompts))
    input_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    options = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return module.generate(input_ids, attention_mask=mask, **options)[:, width:].tolist()


_untouched = cache(load)


@cache
def expected(max_tokens=MAX_TOKENS, num_prompts=None):
    return greedy(_untouched(), prompt_ids()[:num_prompts], max_tokens)
