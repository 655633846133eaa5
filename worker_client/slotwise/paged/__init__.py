"""A small PyTorch worker with a paged KV cache, which takes every index from a plan. It needs the `paged` extra."""

from slotwise.paged.generation import fit_config, generate
from slotwise.paged.model import PagedModel
from slotwise.paged.worker import PagedWorker

__all__ = ["PagedModel", "PagedWorker", "fit_config", "generate"]
