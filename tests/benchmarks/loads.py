"""Made-up loads, as a config and its steps in the JSON form, and the whole path that a worker takes through them."""

from itertools import count, islice

from slotwise.client import Config, connect
from slotwise.vllm import to_step
from tests.benchmarks.timing import timed
from tests.cases import known, new


def decodes(context, num_reqs=256, num_steps=200, block_size=16, **settings):
    """A first step that brings the tables, then decodes, of which one in `block_size` takes a new block."""
    blocks = count(1)
    lengths = {f"r{row}": context + row % 256 for row in range(num_reqs)}
    tables = {req_id: list(islice(blocks, length // block_size + 1)) for req_id, length in lengths.items()}
    steps = [[new(req_id, length, length, 1, tables[req_id]) for req_id, length in lengths.items()]]
    for ahead in range(1, num_steps):
        positions = ((req_id, length + ahead) for req_id, length in lengths.items())
        steps.append([known(each, at, 1, *([] if at % block_size else [[next(blocks)]])) for each, at in positions])
    limits = {"num_blocks": next(blocks), "max_model_len": 1 << (context + 256 + num_steps).bit_length()}
    # Under DCP an id stands for a block on every rank. Smaller blocks let it run the very same steps.
    groups = [{"block_size": block_size // settings.get("dcp_size", 1)}]
    config = Config(**limits, max_num_seqs=num_reqs, kv_groups=groups, **settings)
    return config, [{"requests": requests} for requests in steps]


def mid_decodes(**settings):
    """256 decodes whose contexts start 128 to either side of 1,100 and grow by 200, so their mean is 1,200."""
    return decodes(1_100 - 128, block_size=128, **settings)


def prefills(num_tokens, num_steps=200):
    """Eight fresh prompts a step."""
    length = num_tokens // 8
    tables = [list(range(1 + row * length, 2 + row * length + length // 16)) for row in range(8)]
    steps = [
        {
            "finished": [f"r{number - 1}.{row}" for row in range(8)],
            "requests": [new(f"r{number}.{row}", length, 0, length, table) for row, table in enumerate(tables)],
        }
        for number in range(num_steps)
    ]
    return Config(num_blocks=num_tokens + 2, max_num_batched_tokens=num_tokens, max_model_len=length + 16), steps


def planner_for(stack, transport, target, config):
    if transport == "embedded":
        return stack.enter_context(connect("embedded", config))
    return stack.enter_context(connect(target, config, transport=transport, fallback=False, timeout_s=60))


def whole_path(planner, buffers, agreed=None):
    """From a SchedulerOutput to tensors, block tables included. `agreed` makes each step a data-parallel one."""

    def run(output):
        step = to_step(output)
        if agreed:
            step.agreed = agreed
        for batch in planner.plan(step).batches:
            buffers.load(batch)

    return timed(run)
