"""Faults in an observed engine are reported, and its steps go on being counted."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.vllm.observe import reporter, sampler
from slotwise.vllm.observe.engines import recognise
from slotwise.vllm.observe.observer import Observer
from slotwise.vllm.observe.ring import Ring
from slotwise.wire.observed import MAX_SAMPLE_INT32S, MAX_SAMPLES_IN_FLIGHT
from tests.cases import config, known, new
from tests.commands import eventually
from tests.observe.engines import FullAttentionSpec, GaudiRunner, V1Runner, counted, settled, worker
from tests.scheduler_outputs import scheduler_output

STATES = {"kv_groups": [{"block_size": 4}, {"block_size": 8, "recurrent": True}]}
ARRIVAL = new("a", 12, 9, 2, [1, 2, 3]), new("b", 3, 0, 1, [5])
SOUND = {"starts": [0, 1, 3], "positions": [0, 9, 10], "slots": [20, 13, 14, -1], "table": [[5, 9, 9], [1, 2, 3]]}


@pytest.fixture(scope="module")
def verifying():
    with local_sidecar("--verify") as running:
        yield running


class Run:
    """One engine, and what the sidecar has counted since it began."""

    def __init__(self, sidecar, engine):
        self.sidecar, self.runner, self.before, self.num_steps = sidecar, engine.model_runner, sidecar.scrape(), 0
        self.observer = Observer(sidecar.target, engine)

    def step(self, *requests, copies=None):
        output = self.runner.scheduler_output = scheduler_output({"requests": requests})
        output.kv_cache_block_copies, self.num_steps = copies, self.num_steps + 1
        self.observer.before_step(output)

    def prepare(self, starts, positions, slots, table, req_ids=("b", "a"), block_size=4, array=np.array):
        group = SimpleNamespace(block_size=block_size, block_table=SimpleNamespace(gpu=array(table)))
        runner = self.runner
        runner.input_batch = SimpleNamespace(req_ids=req_ids, block_table=[group])
        runner.query_start_loc, runner.positions = SimpleNamespace(gpu=array(starts)), array(positions)
        runner._prepare_inputs()
        runner._build_attention_metadata(num_tokens=len(positions), slot_mappings={0: array(slots)})

    def since(self, name):
        return Counter(counted(self.sidecar.scrape(), name)) - Counter(counted(self.before, name))

    def end(self):
        """The faults. Every step must have been counted."""
        self.observer.close(wait=False)
        settled(self.sidecar, sum(counted(self.before, "observed_steps").values()) + self.num_steps)
        assert self.since("observed_steps") == {"counted": self.num_steps}
        return self.since("cache_faults")


@pytest.fixture
def start(verifying, monkeypatch):
    monkeypatch.setattr(reporter, "BATCH_S", 0.02)
    monkeypatch.setenv(sampler.VARIABLE, "1")
    return lambda kind=V1Runner, **settings: Run(verifying, worker(config(**settings), kind))


def test_a_double_write_is_a_fault_and_the_verifier_follows_the_steps_around_it(start):
    run = start()
    run.step(new("a", 2, 0, 2, [1]))
    run.step(known("a", 2, 1), new("b", 3, 0, 3, [1]))
    run.step(new("c", 2, 0, 2, [2]))
    assert run.end() == {"two_writers": 1}
    eventually(lambda: run.since("verified_steps") == {"passed": 2})


@pytest.mark.parametrize(("copies", "faults"), [([(7, 2)], {}), (None, {"missing_copy": 1})])
def test_a_hit_inside_a_block_needs_its_copy(start, copies, faults):
    run = start(**STATES)
    run.step(new("a", 7, 4, 3, [1, 3], [2]), copies=copies)
    assert run.end() == faults


def test_a_request_that_is_brought_back_in_mid_block_needs_no_copy(start):
    run = start(**STATES)
    run.step(new("a", 3, 0, 3, [1], [2]))
    run.observer._session._reporter.broken_epoch = 0
    eventually(lambda: run.observer._session._finish_step() or run.since("observed_steps") == {"dropped": 1})
    run.before, run.num_steps = run.sidecar.scrape(), 0
    run.step(known("a", 3, 1))
    assert run.end() == {}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"block_size": 2, "table": [[10, 0, 0, 0, 0, 0], [2, 3, 4, 5, 6, 7]]}, None),
        ({"slots": [20, 13, 14, 1, 15, 40]}, None),
        ({"slots": [20, 13, 15, -1]}, "wrong_slot"),
        ({"slots": [20, -1, 14, -1]}, "wrong_slot"),
        ({"positions": [0, 8, 9]}, "wrong_position"),
        ({"starts": [0, 2, 3]}, "wrong_position"),
        ({"table": [[5, 9, 9], [7, 2, 3]]}, "wrong_table"),
        ({"slots": [20, 13, 14, 4]}, "live_padding"),
    ],
)
def test_the_runners_arrays_are_compared_by_request_and_position(start, changes, fault):
    run = start()
    run.step(*ARRIVAL)
    run.prepare(**SOUND | changes)
    assert run.end() == ({fault: 1} if fault else {})
    assert run.since("observed_samples") == {"faulty" if fault else "differed": 1}  # The plan has the other row order.


@pytest.mark.parametrize(("table", "faults"), [([7, 2, 3], {}), ([1, 7, 3], {"wrong_table": 1})])
def test_an_entry_behind_the_window_may_be_stale(start, table, faults):
    run = start(kv_groups=[{"block_size": 4, "sliding_window": 4}])
    run.step(*ARRIVAL)
    run.prepare(**SOUND | {"table": [[5, 9, 9], table]})
    assert (run.end(), sum(run.since("observed_samples").values())) == (faults, 1)


@pytest.mark.parametrize(("first", "result"), [(9, "matched"), (7, "differed"), (6, "faulty"), (10, "faulty")])
def test_a_request_may_start_lower_by_the_drafts_in_flight(start, first, result):
    run = start()
    taker = run.observer._session._sampler
    taker._sampling = taker._sampling._replace(max_drafts_in_flight=2)
    run.step(new("c", 5, 0, 5, [4, 5]))
    run.step(known("c", 9, 1, [6], num_output_tokens=5))
    run.prepare([0, 1], [first], [16 + first], [[4, 5, 6]], req_ids=["c"])
    run.end()
    assert run.since("observed_samples") == {result: 1}


def test_samples_wait_for_their_event_and_a_full_ring_takes_no_more(start):
    torch, run, device = pytest.importorskip("torch"), start(), SimpleNamespace(is_done=False)
    event = SimpleNamespace(record=lambda: None, query=lambda: device.is_done)
    buffers = torch.zeros((MAX_SAMPLES_IN_FLIGHT, MAX_SAMPLE_INT32S), dtype=torch.int32)
    run.observer._session._sampler._copies = Ring(buffers, lambda: event)
    for number in range(6):
        run.step(new(f"r{number}", 1, 0, 1, [number + 1]))
        slot = 4 * (number + 1) + (number == 1)
        run.prepare([0, 1], [0], [slot], [[number + 1]], req_ids=[f"r{number}"], array=torch.tensor)
    eventually(lambda: run.since("observed_steps") == {"counted": 5})
    assert run.since("observed_samples") == {}
    device.is_done = True
    assert (run.end(), run.since("observed_samples")) == ({"wrong_slot": 1}, {"matched": 3, "faulty": 1})


def test_one_step_in_64_is_sampled_and_its_size_is_bounded(start, monkeypatch):
    monkeypatch.delenv(sampler.VARIABLE)
    monkeypatch.setattr(sampler, "_MAX_TABLE_INT32S", 40)
    run, tables = start(num_blocks=128, max_model_len=256), {"a": [*range(1, 50)], "b": [*range(50, 99)]}
    sent, add = [], run.observer._session._reporter.add
    run.observer._session._reporter.add = lambda report: (sent.extend(report.note.samples), add(report))
    for at in range(192):
        run.step(*(known(name, at, 1) if at else new(name, 1, 0, 1, table) for name, table in tables.items()))
        run.prepare([0, 1, 2], [at, at], [4 + at, 200 + at], [*tables.values()], req_ids=[*tables])
    assert (run.end(), run.since("observed_samples")) == ({}, {"matched": 3})
    shapes = [(each.number, each.groups[0].num_rows, each.groups[0].num_columns) for each in sent]
    assert shapes == [(0, 2, 1), (127, 1, 32), (191, 0, 48)]


def test_an_error_in_sampling_is_logged_once_and_the_steps_are_still_counted(start, caplog):
    run = start()
    for name, block in (("a", 1), ("b", 2)):
        run.step(new(name, 1, 0, 1, [block]))
        run.runner._prepare_inputs()
        run.runner._build_attention_metadata(num_tokens=1)
    assert (run.end(), run.since("observed_samples")) == ({}, {})
    assert sum(sampler.NOT_COMPARING in record.getMessage() for record in caplog.records) == 1


@pytest.mark.parametrize(("order", "faults"), [("wr", {}), ("rw", {"launch_order": 1})])
def test_a_prefill_on_gaudi_must_follow_the_writer_of_its_context(start, order, faults):
    run = start(GaudiRunner, profile="gaudi")
    run.step(new("w", 6, 0, 6, [1, 2]), new("r", 6, 4, 2, [1, 3]))
    requests = {"w": ("w", 0, 6), "r": ("r", 4, 2)}
    run.runner.run([([requests[name]], (1, 8, 1), (1, 8, 1)) for name in order])
    assert run.end() == faults


def test_a_group_is_guarded_by_its_manager_and_the_log_names_the_others(verifying, caplog):
    engine = worker(config())
    mla, sink = (type(f"{name}Spec", (FullAttentionSpec,), {}) for name in ("MLAAttention", "SinkFullAttention"))
    specs = mla(block_size=4, prefix_replay_tokens=8), sink(block_size=4), SimpleNamespace(block_size=4)
    engine.model_runner.kv_cache_config.kv_cache_groups = [SimpleNamespace(kv_cache_spec=each) for each in specs]
    found = recognise(engine).config
    assert ([group.guarded for group in found.kv_groups], found.prefix_replay_tokens) == ([True, False], 8)
    Observer(verifying.target, engine).close()
    assert caplog.text.count("does not check the blocks of KV groups [1, 2] across steps") == 1


@pytest.mark.parametrize(("given", "connector", "unit"), [(None, None, 4), (2, None, 2), (2, "nixl", None)])
def test_the_match_unit_is_the_engines_unless_a_connector_fills_blocks(given, connector, unit):
    engine = worker(config(**STATES))
    engine.vllm_config.cache_config.prefix_match_unit, engine.vllm_config.kv_transfer_config = given, connector
    assert recognise(engine).config.prefix_match_unit == unit


def test_a_sharded_or_recurrent_group_is_not_compared():
    whole = worker(config(**STATES))
    sharded = worker(config(), decode_context_parallel_size=2, cp_kv_cache_interleave_size=1)
    assert (recognise(whole).uncompared, recognise(sharded).uncompared) == ([1], [0])
