"""A careless worker: its steps are well formed, but it picks blocks from so few that they often collide."""

from dataclasses import dataclass, replace

from slotwise.client import Config
from slotwise.planner.verifier.row import oldest_position

MAX_MODEL_LEN = 40


def random_config(draw):
    kinds = [
        {},
        {"sliding_window": draw.randint(1, 7)},
        {"attention_chunk_size": draw.choice([4, 6, 8])},
        {"recurrent": True, "num_speculative_blocks": draw.choice([0, 0, 1, 2])},
    ]
    groups = [
        draw.choice(kinds) | {"block_size": draw.choice([2, 4]), "guarded": draw.random() < 0.93}
        for _ in range(draw.choice([1, 1, 2, 3]))
    ]
    num_spec_tokens = draw.choice([0, 0, 2])
    return Config(
        kv_groups=groups,
        num_blocks=draw.choice([12, 24, 48]) * len(groups),
        null_block=draw.choice([0, 0, 0, None]),
        max_num_seqs=4,
        max_model_len=MAX_MODEL_LEN,
        num_spec_tokens=num_spec_tokens,
        async_spec=num_spec_tokens > 0 and draw.random() < 0.5,
        prefix_match_unit=draw.choice([None, None, 1]),
        prefix_replay_tokens=draw.choice([0, 0, 0, 3]),
        dcp_size=draw.choice([1, 1, 1, 2]),
    )


@dataclass(frozen=True)
class _Request:
    prompt: int
    tables: list
    end: int = 0  # Of its last step.
    num_drafts: int = 0


class RandomWorker:
    def __init__(self, config, draw):
        self._config, self._draw = config, draw
        self._carelessness = draw.choice([0.02, 0.1, 0.3])
        self._requests, self._proposed, self._doomed = {}, {}, set()

    def propose(self):
        """A step in its JSON form. It counts as run only after `accept`."""
        draw = self._draw
        finished = [
            req_id
            for req_id, each in self._requests.items()
            if draw.random() < 0.1 or each.end > 32 or req_id in self._doomed
        ]
        self._proposed = {req_id: each for req_id, each in self._requests.items() if req_id not in finished}
        self._copies = [[self._any_block(), self._any_block()]] if self._slips() else []
        requests = [
            self._go_on(req_id) if req_id in self._proposed and draw.random() < 0.85 else self._arrive(req_id)
            for req_id in draw.sample("abcde", draw.randint(0, 4))
        ]
        return {"requests": requests, "finished": finished, "block_copies": self._copies}

    def accept(self, doomed):
        """The next step that runs will finish the `doomed` requests."""
        self._requests, self._doomed = self._proposed, doomed

    def _slips(self):
        return self._draw.random() < self._carelessness

    def _any_block(self):
        return self._draw.randrange(1, self._config.num_blocks)

    def _new_block(self, taken):
        if self._slips():
            return self._draw.randrange(self._config.num_blocks)
        held = {block for each in self._proposed.values() for table in each.tables for block in table}
        return self._draw.choice(sorted(set(range(1, self._config.num_blocks)) - held - taken) or [self._any_block()])

    def _grow(self, tables, end, num_drafts=0):
        """Adds blocks up to position `end`, and returns those that it added."""
        added = []
        for group, span, table in zip(self._config.kv_groups, self._config.tokens_per_block, tables, strict=True):
            length, start = -(-end // span) + group.num_speculative_blocks, len(table)
            if self._draw.random() < 0.1:  # Lookahead, or a recurrent table that has stopped growing.
                length = start if group.recurrent else length + 1
            while len(table) < length:
                is_gap = group.recurrent and len(table) < (end - num_drafts - 1) // span
                is_null = is_gap and self._config.null_block == 0 and self._draw.random() < 0.5
                table.append(0 if is_null else self._new_block({block for each in tables for block in each}))
            added.append(table[start:])
        return added

    def _arrive(self, req_id):
        """Often on the prefix of another request, of one that came in this step, or of its own earlier self."""
        draw, config = self._draw, self._config
        donor = draw.choice([None, *self._proposed.values()])
        context = draw.randint(0, min(donor.end, 24)) if donor else draw.choice([0, 0, draw.randrange(12)])
        scheduled, tables = draw.randint(1, 7), []
        for number, (group, span) in enumerate(zip(config.kv_groups, config.tokens_per_block, strict=True)):
            table = donor.tables[number][: (context + (span - 1) * self._slips()) // span] if donor else []
            if not group.is_full_attention and config.null_block == 0:
                num_nulls = draw.randint(0, len(table)) if draw.random() < 0.3 else 0
                table[:num_nulls] = [0] * num_nulls
            tables.append(table)
        self._grow(tables, context + scheduled)
        for span, table in zip(config.tokens_per_block, tables, strict=True):
            if context % span and any(table[context // span : context // span + 1]) and not self._slips():
                self._copies.append([self._any_block(), table[context // span]])
        prompt = context + draw.randint(1, 8)
        self._proposed[req_id] = _Request(prompt, tables, context + scheduled)
        counts = {"num_prompt_tokens": prompt, "num_computed_tokens": context, "num_scheduled_tokens": scheduled}
        return {"id": req_id, **counts, "block_ids": tables}

    def _can_go_back(self, context, earlier):
        """A state cannot be undone, and the planner stops following the blocks that a window has left behind."""
        return earlier == context or all(
            not group.recurrent and oldest_position(group, earlier) // span == oldest_position(group, context) // span
            for group, span in zip(self._config.kv_groups, self._config.tokens_per_block, strict=True)
        )

    def _go_on(self, req_id):
        draw, config, request = self._draw, self._config, self._proposed[req_id]
        rejected = draw.randint(0, request.num_drafts)
        context = request.end - rejected
        if not rejected and draw.random() < 0.1:  # A KV load has failed.
            context = draw.choice([each for each in range(context + 1) if self._can_go_back(context, each)])
        drafts = draw.randint(0, config.num_spec_tokens) if context >= request.prompt else 0
        scheduled = 1 + drafts if context >= request.prompt else draw.randint(1, 5)
        tables = [list(table) for table in request.tables]
        fields = {"id": req_id, "num_computed_tokens": context, "num_scheduled_tokens": scheduled}
        fields |= {"num_draft_tokens": drafts, "new_block_ids": self._grow(tables, context + scheduled, drafts)}
        if config.async_spec:
            fields |= {"num_computed_tokens": context + rejected, "num_rejected_tokens": rejected}
        self._proposed[req_id] = replace(request, tables=tables, end=context + scheduled, num_drafts=drafts)
        return fields
