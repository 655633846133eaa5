"""A real model gives the tokens of transformers, in a run that has every hard case."""

import pytest

from tests.paged.hard_run import TIGHT, hard_run
from tests.paged.reference import MAX_TOKENS, expected, load, needs_transformers, prompt_ids

pytestmark = needs_transformers


@pytest.fixture(scope="module")
def model():
    from slotwise.paged import PagedModel

    return PagedModel(load())


@pytest.mark.parametrize("profile", ["cuda", "gaudi"])
def test_greedy_tokens_equal_those_of_transformers(model, sidecar, profile):
    prompts = prompt_ids()
    assert len(prompts) >= 16
    assert len(set(map(len, prompts))) >= 10
    outputs, seen = hard_run(model, sidecar.target, TIGHT | {"profile": profile}, prompts, MAX_TOKENS)
    assert outputs == expected()
    assert seen == {"chunked prefill", "prefix hit", "preemption", "reordering", "padding"}
