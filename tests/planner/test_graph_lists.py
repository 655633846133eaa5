"""The two lists of graph sizes that vLLM has from 0.34 on."""

import pytest

from slotwise.client import Agreed, Config, ConfigError, VerificationError, agree, connect, dispatch, verify
from tests.cases import config, new, step

PREFILL, DECODE = "prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"


def two_lists(prefill=(10, 20), decode=(3, 6), **settings):
    return config(profile="cuda-v2", **{PREFILL: prefill, DECODE: decode}, **settings)


@pytest.mark.parametrize(
    ("num_tokens", "uniform", "shape"),
    [
        (4, True, ("FULL", 6, 3)),
        (12, True, ("FULL", 12, 6)),
        (14, True, ("PIECEWISE", 20, None)),
        (4, False, ("PIECEWISE", 10, None)),
        (21, False, ("NONE", 21, None)),
    ],
)
def test_a_decode_takes_a_request_count_and_any_other_batch_a_token_count(num_tokens, uniform, shape):
    found = dispatch(two_lists(num_spec_tokens=1), num_tokens, uniform)
    assert (found.graph_mode, found.num_tokens_after_padding, found.num_reqs_after_padding) == shape


def test_a_decode_size_above_the_token_budget_is_captured_at_the_budget():
    limited = two_lists(num_spec_tokens=1, max_decode_cudagraph_capture_tokens=11)
    assert dispatch(limited, 8, True).num_reqs_after_padding == 5


def test_a_mixed_batch_that_only_a_decode_graph_could_hold_is_above_the_sizes():
    assert dispatch(two_lists(prefill=[2]), 5).reason == "above_max_capture_size"


def test_capture_sizes_read_back_as_the_union_in_tokens():
    assert two_lists(num_spec_tokens=1).capture_sizes == (6, 10, 12, 20)


def test_the_list_that_is_left_out_has_its_default():
    assert getattr(two_lists(decode=None, num_spec_tokens=2), DECODE) == (1, 2, 3, 4, 6, 8)


def test_the_json_form_survives_a_change_of_another_setting():
    assert Config.from_dict(two_lists().to_dict() | {"num_spec_tokens": 1}).capture_sizes == (6, 10, 12, 20)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"capture_sizes": [4]}, "capture_sizes"),
        ({"max_cudagraph_capture_size": 8}, "max_cudagraph_capture_size"),
        ({"graph_rule": "v1"}, PREFILL),
    ],
)
def test_a_setting_that_clashes_with_the_lists_is_refused_by_name(settings, field):
    with pytest.raises(ConfigError) as refusal:
        two_lists(**settings)
    assert refusal.value.field == field


def test_ranks_that_share_no_graph_keep_their_own_sizes():
    ranks = two_lists(prefill=[2])
    assert agree(ranks, [dispatch(ranks, 5, True), dispatch(ranks, 2)]) == [Agreed(5, "NONE"), Agreed(2, "NONE")]


def test_the_verifier_does_not_take_a_size_from_the_other_list():
    request = new("A", 3, 0, 3, [1])
    plan = connect("embedded", two_lists(prefill=[6], decode=[1])).plan(step(request))
    verify(two_lists(prefill=[6], decode=[1]), [request], plan)
    with pytest.raises(VerificationError, match="no graph of 6 tokens"):
        verify(two_lists(prefill=[10], decode=[6]), [request], plan)
