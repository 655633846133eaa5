"""The line by which a user knows that the plugin is there, in the log of a real `vllm serve`."""

from tests.engine.server import ENVIRONMENT


def test_a_forked_worker_says_that_slotwise_is_loaded_before_its_first_step(engine):
    assert ENVIRONMENT["VLLM_WORKER_MULTIPROC_METHOD"] == "fork"
    engine.complete([[1, 2, 3]], max_tokens=1)
    log = engine.log.read_text()
    assert log.count("Slotwise is loaded") == 1
    assert log.index("Slotwise is loaded") < log.index("Slotwise is observing")
