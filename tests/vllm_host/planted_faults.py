"""Faults of the kinds that engines ship, planted in a live scheduler.

Each function arms one fault in a driver's scheduler. The fault adds to `seen["planted"]` when it takes effect.
"""


def free_a_live_block(driver, draw):
    scheduler = driver.scheduler
    schedule = scheduler.schedule

    def free_then_schedule():
        if not driver.seen["planted"] and (blocks := _live_blocks(driver, group=0)):
            scheduler.kv_cache_manager.block_pool.free_blocks([draw.choice(blocks)])
            driver.seen["planted"] += 1
        return schedule()

    scheduler.schedule = free_then_schedule


def free_a_window_early(driver, draw):
    """From now on the second group gives up its blocks one block too soon."""
    manager = _managers(driver)[1]
    remove = manager.remove_skipped_blocks

    def remove_early(req_id, num_tokens, *others, **named):
        blocks = manager.req_to_blocks.get(req_id, ())
        remove(req_id, num_tokens, *others, **named)
        before = list(blocks)
        remove(req_id, num_tokens + manager.block_size, *others, **named)
        driver.seen["planted"] += before != list(blocks)

    manager.remove_skipped_blocks = remove_early


def give_a_block_twice(driver, draw):
    _hand_out_again(driver, draw, group=0)


def share_a_state_block(driver, draw):
    _hand_out_again(driver, draw, group=1)


def drop_a_copy(driver, draw):
    """The copy of a partial prefix hit into the arriving request's own block never reaches the worker."""
    _drop_copy(driver, draw, is_for_an_arrival=True)


def drop_a_saving_copy(driver, draw):
    """The copy that saves a running request's state for later hits is lost. No table has its destination yet."""
    _drop_copy(driver, draw, is_for_an_arrival=False)


def share_without_a_copy(driver, draw):
    """A request with a partial prefix hit goes on writing in the block that it hit."""
    manager = draw.choice(_managers(driver))
    allocate = manager.allocate_new_blocks

    def allocate_without_a_copy(req_id, *others, **named):
        is_arriving = driver.scheduler.requests[req_id] not in driver.scheduler.running
        if is_arriving and not driver.seen["planted"] and manager._partial_hit_reqs.pop(req_id, None):
            driver.seen["planted"] += 1
        return allocate(req_id, *others, **named)

    manager.allocate_new_blocks = allocate_without_a_copy


def _managers(driver):
    return driver.scheduler.kv_cache_manager.coordinator.single_type_managers


def _live_blocks(driver, group):
    """The blocks that running requests have to themselves."""
    tables = _managers(driver)[group].req_to_blocks
    blocks = [block for request in driver.scheduler.running for block in tables[request.request_id]]
    return [block for block in blocks if block.ref_cnt == 1 and not block.is_null]


def _hand_out_again(driver, draw, group):
    """Once, the pool gives this group a block that a running request holds, as if it were free."""
    manager, pool = _managers(driver)[group], driver.scheduler.kv_cache_manager.block_pool
    allocate, get_new_blocks = manager.allocate_new_blocks, pool.get_new_blocks

    def get_a_live_block(count):
        if driver.seen["planted"] or not count or not (blocks := _live_blocks(driver, group)):
            return get_new_blocks(count)
        block = draw.choice(blocks)
        pool._maybe_evict_cached_block(block)
        block.ref_cnt += 1
        driver.seen["planted"] += 1
        return [*get_new_blocks(count - 1), block]

    def allocate_from_a_faulty_pool(*arguments, **named):
        pool.get_new_blocks = get_a_live_block
        blocks = allocate(*arguments, **named)
        pool.get_new_blocks = get_new_blocks
        return blocks

    manager.allocate_new_blocks = allocate_from_a_faulty_pool


def _drop_copy(driver, draw, is_for_an_arrival):
    schedule = driver.scheduler.schedule

    def schedule_and_drop():
        output = schedule()
        arriving = {block for request in output.scheduled_new_reqs for table in request.block_ids for block in table}
        copies = [copy for copy in output.kv_cache_block_copies or () if (copy[1] in arriving) == is_for_an_arrival]
        if copies and not driver.seen["planted"]:
            output.kv_cache_block_copies.remove(draw.choice(copies))
            driver.seen["planted"] += 1
        return output

    driver.scheduler.schedule = schedule_and_drop
