import pytest

from slotwise.client import Config, ConfigError, KVGroup
from slotwise.planner.settings.bucketing import Axis, Bucketing
from slotwise.v1 import planner_pb2 as pb


@pytest.mark.parametrize(
    ("settings", "field", "problem"),
    [
        ({"num_block": 3}, "num_block", "unknown key"),
        ({"typo": None}, "typo", "unknown key"),
        ({"kv_groups": [{"blocksize": 4}]}, "kv_groups.0.blocksize", "unknown key"),
        ({"num_blocks": None}, "num_blocks", "is required"),
        ({"num_blocks": "64"}, "num_blocks", "valid integer"),
        ({"num_blocks": True}, "num_blocks", "valid integer"),
        ({"num_blocks": 2**31}, "num_blocks", "less than or equal"),
        ({"max_num_seqs": 0}, "max_num_seqs", "greater than or equal to 1"),
        ({"profile": "tpu"}, "profile", "is not one of cuda, cuda-v2"),
        ({"profile": ["cuda"]}, "profile", "valid string"),
        ({"order": "random"}, "order", "four_region"),
        ({"model": "\ud800"}, "model", "valid string"),
        ({"null_block": 64}, "null_block", "outside the cache"),
        ({"kv_groups": []}, "kv_groups", "at least 1"),
        ({"kv_groups": [{"block_size": 16, "kernel_block_size": 5}]}, "kv_groups.0.kernel_block_size", "not divide"),
        ({"num_blocks": 2**30, "kv_groups": [{"kernel_block_size": 4}]}, "kv_groups.0.kernel_block_size", "overflow"),
        ({"capture_sizes": [4, -1]}, "capture_sizes.1", "greater than or equal to 1"),
        ({"max_tracked_requests": 8}, "max_tracked_requests", "at least max_num_seqs"),
        ({"max_model_len": 2**26}, "max_model_len", "above the limit"),
        ({"max_num_batched_tokens": 2**22, "kv_groups": [{}] * 3}, "max_num_batched_tokens", "above the limit"),
    ],
)
def test_a_bad_config_names_its_field(settings, field, problem):
    with pytest.raises(ConfigError, match=problem) as refusal:
        Config(**({"num_blocks": 64} | settings))
    assert refusal.value.field == field


def test_a_profile_is_only_defaults():
    config = Config(profile="cuda-v2", num_blocks=8, order="none")
    assert (config.order, config.graph_rule) == ("none", "v2")


def test_null_means_the_default_except_for_the_null_block():
    config = Config.from_dict({"num_blocks": 8, "max_num_seqs": 3, "capture_sizes": None, "null_block": None})
    assert (config.capture_sizes, config.null_block) == ((1, 2, 3, 4), None)


def test_the_json_form_reads_back_unchanged():
    config = Config(num_blocks=8, num_spec_tokens=2, kv_groups=[KVGroup(block_size=32, sliding_window=64)])
    assert Config.from_dict(config.to_dict()) == config


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Config, pb.Config),
        (KVGroup, pb.KvGroup),
        (Bucketing, pb.Bucketing),
        (Axis, pb.Axis),
    ],
)
def test_the_proto_has_every_setting(model, message):
    assert set(model.model_fields) == set(message.DESCRIPTOR.fields_by_name)


def test_the_default_number_of_fixed_rows_shrinks_to_fit_the_memory_limit():
    assert Config(num_blocks=8, max_num_seqs=1024, kv_groups=[{"block_size": 1}]).max_tracked_requests == 2048
