"""The compiled codec and the Python reader follow one declaration, and buffers are sized from it."""

import random
from itertools import count, islice

import pytest

from slotwise.client import Verifier, connect
from slotwise.planner.codec import GARBLED, SHORT, Codec, Translation, walk
from slotwise.planner.compiler import compiled
from slotwise.planner.errors import WireError
from slotwise.planner.format import Field, named_items
from slotwise.planner.kernel import Pinned, address_of, view
from slotwise.planner.layouts import layout_of
from slotwise.planner.plan import Batch
from tests.ascend.cases import ascend
from tests.cases import config, new, step
from tests.padded.cases import gaudi

GROUPS = [{"block_size": 4}, {"block_size": 8, "kernel_block_size": 2}, {"block_size": 4, "sliding_window": 6}]
LIMITS = {"num_blocks": 1000, "max_num_seqs": 7, "max_num_batched_tokens": 45, "max_model_len": 64}
LIMITS |= {"num_spec_tokens": 2}
CONFIGS = {
    "flat": config(**LIMITS, kv_groups=GROUPS),
    "flat in a full graph": config(**LIMITS, graph_mode="FULL", capture_sizes=[3, 45]),
    "flat with 32-bit slots": config(**LIMITS, kv_groups=GROUPS, slot_dtype="int32"),
    "sharded": config(**LIMITS, dcp_size=2, dcp_rank=1),
    "ascend": ascend(**LIMITS, graph_mode="FULL", sequence_parallel_size=4),
    "ascend 310p": ascend(**LIMITS, profile="ascend-310p", kv_groups=[{"block_size": 4, "kernel_block_size": 2}]),
    "ascend on the first pcp rank": ascend(**LIMITS, pcp_size=4, dcp_size=2),
    "ascend on the last pcp rank": ascend(**LIMITS, pcp_size=4, pcp_rank=3, mla=True),
    "padded": gaudi(**LIMITS, max_prefill_batch_size=4),
    "padded with 32-bit slots": gaudi(**LIMITS, slot_dtype="int32", always_one_logit=True),
    "padded and merged": gaudi(**LIMITS, merged_prefill=True, max_prefill_batch_size=4),
    "padded and contiguous": gaudi(**LIMITS, contiguous_pa=True),
    "padded without buckets": gaudi(**LIMITS, prompt_buckets=[], decode_buckets=[], bucketing={"strategy": "none"}),
}
each_config = pytest.mark.parametrize("settings", CONFIGS.values(), ids=CONFIGS)

# A request's prompt, computed, scheduled and draft tokens. Each step is at a limit, and each context is the longest.
LARGEST_STEPS = {
    "one prefill": [(64, 19, 45, 0)],
    "every decode with every draft": [(1, 61, 3, 2)] * 7,
    "every row a prefill": [(64, 59, 5, 0)] * 6 + [(64, 49, 15, 0)],
    "one-token prefills beside a long one": [(64, 63, 1, 0)] * 6 + [(64, 25, 39, 0)],
    "decodes beside a prefill": [(1, 61, 3, 2)] * 6 + [(64, 37, 27, 0)],
}


def requests_of(settings, name):
    blocks, requests = count(settings.num_blocks - 1, -1), []
    for row, (*counts, drafts) in enumerate(LARGEST_STEPS[name]):
        tables = [list(islice(blocks, -(-settings.max_model_len // size))) for size in settings.tokens_per_block]
        requests.append(new(str(row), *counts, *tables, draft=drafts))
    return requests


def read_at(codec_address: int, data: bytearray, start: int):
    return address_of(data), walk(view(Codec, codec_address), address_of(data), start, len(data), False)


def compiled_places(format, data, start):
    """Each field's number, each array's offset and shape, and the message's end."""
    translation = Translation(format)
    codec, words, found = Pinned(translation.codec), translation.codec.words, {}
    address, end = compiled(read_at)(codec.address, data, start)
    for item in named_items(format.kind):
        first, *shape = words[translation.word_of[item.name] :][: 1 + item.ndim].tolist()
        found[item.name] = (first - address - start, tuple(shape)) if item.ndim else first
    return found, end


def python_places(format, data, start):
    (places, end), found = format.locate(data, start), {}
    for item in named_items(format.kind):
        offset, _ = place = places[item.name]
        found[item.name] = place if item.ndim else item.unpack_from(data, start + offset)[0]
    return found, end


def random_message(format, rng):
    fields = {
        item.name: rng.randrange(len(item.choices) or 6) for item in named_items(format.kind) if isinstance(item, Field)
    }
    return format.pack(**fields, **{item.name: 0 for item in format.shapes(**fields) if item.ndim})


def test_the_configs_here_have_every_kind_of_batch():
    def kinds_below(kind):
        return {each for child in kind.__subclasses__() for each in (child, *kinds_below(child))}

    kinds = {kind for kind in kinds_below(Batch) if kind.__module__.startswith("slotwise.")}
    assert {layout_of(settings).batch_type for settings in CONFIGS.values()} == kinds


@each_config
@pytest.mark.parametrize("message", ["step_format", "plan_format", "batch_format"])
def test_both_readers_find_the_same_places_under_any_header(settings, message):
    format, rng = getattr(layout_of(settings), message), random.Random(0)
    for _ in range(20):
        start = 8 * rng.randrange(3)
        data = bytearray(start) + random_message(format, rng)
        assert compiled_places(format, data, start) == python_places(format, data, start)


@each_config
def test_both_readers_find_the_same_places_in_a_real_plan(settings):
    plan = connect("embedded", settings).plan(step(*requests_of(settings, "decodes beside a prefill")))
    layout, data, start = layout_of(settings), bytearray(bytes(plan)), 0
    for format in [layout.plan_format] + [layout.batch_format] * len(plan.batches):
        found, end = python_places(format, data, start)
        assert compiled_places(format, data, start) == (found, end)
        start = end
    assert start == len(data)


@each_config
@pytest.mark.parametrize(
    ("damage", "outcome", "problem"),
    [(lambda data: data[:-1], SHORT, "short"), (lambda data: bytearray(1) + data[1:], GARBLED, "tag")],
    ids=["a byte short", "a wrong tag"],
)
def test_both_readers_refuse_a_damaged_batch(settings, damage, outcome, problem):
    format = layout_of(settings).batch_format
    data = damage(random_message(format, random.Random(0)))
    assert compiled_places(format, data, 0)[1] == outcome
    with pytest.raises(WireError, match=problem):
        format.locate(data)


@each_config
@pytest.mark.parametrize("name", LARGEST_STEPS)
def test_a_largest_step_fits_the_room_for_a_plan(settings, name):
    requests = requests_of(settings, name)
    plan = connect("embedded", settings).plan(step(*requests))
    Verifier(settings).check({"requests": requests}, plan)
    assert len(bytes(plan)) <= layout_of(settings).max_plan_bytes


@each_config
@pytest.mark.parametrize("name", LARGEST_STEPS)
def test_a_largest_step_fits_the_torch_buffers(settings, name):
    pytest.importorskip("torch")
    from slotwise.client.buffers import TorchBuffers

    buffers = TorchBuffers(settings)
    for batch in connect("embedded", settings).plan(step(*requests_of(settings, name))).batches:
        for field, tensor in buffers.load(batch)._asdict().items():
            assert [each.tolist() for each in tensor] == [each.tolist() for each in getattr(batch, field)], field
