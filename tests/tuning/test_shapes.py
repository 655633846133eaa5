import json
import random

import pytest

from slotwise.planner.config import Config
from slotwise.planner.counts import PassStats, StepStats
from slotwise.planner.errors import FileError
from slotwise.stats.shapes import ShapeHistogram, read_shapes_document, shapes_document
from tests.tuning.loads import flat_step

GAUDI = Config(profile="gaudi", num_blocks=6000, max_model_len=16384)


def decodes(config, needs, **options):
    histogram = ShapeHistogram(config, **options)
    for rows, blocks in needs:
        need = rows, 1, blocks
        only = PassStats("FULL", None, rows, rows, need, need, phase="decode", num_blocks=blocks)
        histogram.add(StepStats(None, [only], 0, list))
    return histogram


def bucket_of(rows, blocks):
    return next(each for each in GAUDI.decode_buckets if each[0] >= rows and each[2] >= blocks)


def test_a_full_histogram_rounds_needs_up_within_their_buckets_and_forgets_nothing():
    rng = random.Random(0)
    needs = [(rows, rng.randint(rows, 20 * rows)) for rows in rng.choices(range(1, 257), k=5000)]
    cells = decodes(GAUDI, needs, max_cells=300).cells("decode")

    assert 75 < len(cells) <= 300
    assert sum(cell.real_blocks for cell in cells) == sum(blocks for _, blocks in needs)
    assert all(cell.real_tokens <= cell.passes * cell.rows for cell in cells)
    assert all(cell.real_blocks <= cell.passes * cell.blocks for cell in cells)
    ran = sorted(bucket_of(cell.rows, cell.blocks) for cell in cells for _ in range(cell.passes))
    assert ran == sorted(bucket_of(*need) for need in needs)


def test_it_stays_bounded_under_a_config_with_a_bucket_for_every_need():
    needs = [(rows, blocks) for rows in range(1, 65) for blocks in range(64, 128)]
    config = Config(profile="gaudi", num_blocks=6000, decode_buckets=[(rows, 1, blocks) for rows, blocks in needs])
    assert len(decodes(config, needs, max_cells=100).cells("decode")) <= 100


def test_flat_passes_are_kept_apart_by_the_graphs_that_can_take_them():
    histogram = ShapeHistogram(Config(num_blocks=64))
    for reason, tokens, uniform in [(None, 3, True), (None, 3, False), ("attention_state", 5, False), (None, 0, True)]:
        histogram.add(flat_step(tokens, uniform, reason))
    assert histogram.to_dict()["needs"] == {
        "uniform": [[1, 3, 0, 1, 1, 3, 0]],
        "general": [[1, 3, 0, 1, 1, 3, 0]],
        "graphless": [[1, 5, 0, 1, 1, 5, 0]],
    }


def test_merged_histograms_read_back_from_their_document():
    twin, other = (GAUDI.model_copy(update=change) for change in ({"engine_id": "b", "rank": 1}, {"model": "other"}))
    workers = [decodes(GAUDI, [(2, 9)]), decodes(twin, [(2, 9), (3, 9)]), decodes(other, [(1, 1)])]
    workers[0].merge(workers.pop(1))
    first, second = read_shapes_document(json.loads(json.dumps(shapes_document(workers))))

    assert (first.config, first.steps, second.config) == (GAUDI, 3, other)
    assert first.cells("decode") == [(2, 1, 9, 2, 4, 4, 18), (3, 1, 9, 1, 3, 3, 9)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version: 3 is not supported"),
        ({"config": {}}, "config: num_blocks: is required"),
        ({"steps": "3"}, "steps: should be a valid integer"),
        ({"needs": {"uniform": []}}, "'uniform' is no kind of pass in the padded layout"),
        ({"needs": {"decode": [[0, 1, 9, 1, 1, 1, 9]]}}, "needs.decode.0.0: should be greater"),
        ({"needs": {"decode": [[2, 1, 9, 1, 2, 2, 10]]}}, "needs.decode.0: the totals"),
    ],
)
def test_a_damaged_histogram_is_refused_by_field(change, message):
    with pytest.raises(FileError, match=message):
        ShapeHistogram.from_dict(decodes(GAUDI, [(2, 9)]).to_dict() | change)
