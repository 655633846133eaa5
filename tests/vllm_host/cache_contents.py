"""What each block of the KV cache really holds, as a device would fill it. It knows nothing of ownership."""


class CacheContents:
    """A slot or a recurrent state holds a digest of all the tokens up to its own."""

    def __init__(self, kv_groups):
        self._groups = kv_groups
        self._blocks = {}  # By block id: the group that wrote it last, and its digests. A state is one digest.
        self._tables = {}
        self._digests = {}  # By request: one for each token that it is known to have.
        self._state_columns = {}  # By request and group: where its last step left the recurrent state.

    def run(self, step):
        """Runs a `ScheduledStep`. Returns the requests that read anything but their own tokens."""
        output, victims = step.output, set()
        self._take_in(output)
        for source, destination in output.kv_cache_block_copies or ():
            group, digests = self._blocks.get(source, (None, []))
            self._blocks[destination] = group, list(digests)
        passes = [_Pass(step, req_id, self._digests[req_id]) for req_id in output.num_scheduled_tokens]
        layers = [(each, group) for each in passes for group in range(len(self._groups))]
        recurrent = [layer for layer in layers if self._groups[layer[1]].get("recurrent")]
        attention = [layer for layer in layers if layer not in recurrent]

        # A recurrent layer reads its state and then writes it. An attention layer writes its keys and then reads.
        victims |= {each.req_id for each, group in recurrent if not self._has_state(each, group, each.context)}
        for layer in recurrent:
            self._write_states(*layer)
        for layer in attention:
            self._write_slots(*layer)
        victims |= {each.req_id for each, group in attention if not self._has_slots(each, group)}
        # Two requests that update one state in place race with each other.
        victims |= {each.req_id for each, group in recurrent if not self._has_state(each, group, each.accepted_end)}
        return victims

    def _take_in(self, output):
        for request in output.scheduled_new_reqs:
            self._tables[request.req_id] = [list(table) for table in request.block_ids]
            self._digests[request.req_id] = _extend([], request.prefill_token_ids)
            for group, settings in enumerate(self._groups):
                self._state_columns[request.req_id, group] = (request.num_computed_tokens - 1) // settings["block_size"]
        cached = output.scheduled_cached_reqs
        for req_id, appended in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self._tables[req_id], appended or (), strict=False):
                table += blocks

    def _read(self, each, group, column):
        """Groups lay a block out in their own ways, so what another group wrote reads as nothing."""
        writer, digests = self._blocks.get(self._tables[each.req_id][group][column], (None, []))
        return digests if writer == group else [None] * self._groups[group]["block_size"]

    def _write(self, each, group, column, digests):
        self._blocks[self._tables[each.req_id][group][column]] = group, digests

    def _write_slots(self, each, group):
        size = self._groups[group]["block_size"]
        for position in range(each.context, each.end):
            digests = self._read(each, group, position // size)
            digests[position % size] = each.digests[position]
            self._write(each, group, position // size, digests)

    def _has_slots(self, each, group):
        settings, oldest = self._groups[group], 0
        if window := settings.get("sliding_window"):
            oldest = max(each.context - window + 1, 0)
        if chunk := settings.get("attention_chunk_size"):
            oldest = each.context - each.context % chunk
        size = settings["block_size"]
        found = []
        for column in range((each.end - 1) // size + 1):
            found += self._read(each, group, column)
        return found[oldest : each.end] == each.digests[oldest:]

    def _write_states(self, each, group):
        """The state after each draft goes to a column of its own. One at a block's end is saved for prefix hits."""
        size = self._groups[group]["block_size"]
        first_column, first_length = (each.end - 1) // size, each.end - each.num_drafts
        lengths = {first_column + draft: first_length + draft for draft in range(1 + each.num_drafts)}
        self._state_columns[each.req_id, group] = first_column + each.accepted_end - first_length
        if (boundary := each.accepted_end // size * size) >= first_length:
            lengths[boundary // size - 1] = boundary
        for column, length in lengths.items():
            self._write(each, group, column, [each.digests[length - 1]])

    def _has_state(self, each, group, length):
        column = self._state_columns[each.req_id, group]
        return length == 0 or self._read(each, group, column) == [each.digests[length - 1]]


class _Pass:
    """One request's part of a step. Making it adds the step's sampled tokens to the request's digests."""

    def __init__(self, step, req_id, digests):
        self.req_id, self.context = req_id, step.context_lens[req_id]
        self.end = self.context + step.output.num_scheduled_tokens[req_id]
        self.num_drafts = len(step.output.scheduled_spec_decode_tokens.get(req_id, ()))
        self.accepted_end = self.end - self.num_drafts + step.num_accepted_tokens.get(req_id, 0)
        if sampled := step.sampled_token_ids[req_id]:
            del digests[self.end - self.num_drafts :]
            _extend(digests, sampled)
        self.digests = digests[: self.accepted_end] + [("rejected", req_id)] * (self.end - self.accepted_end)


def _extend(digests, tokens):
    for token in tokens:
        digests.append(hash((digests[-1] if digests else 0, token)))
    return digests
