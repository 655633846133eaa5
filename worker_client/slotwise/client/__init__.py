"""The worker's side of Slotwise. These names, and `slotwise.client.buffers`, are the public Python API.

Importing this loads neither torch nor Numba.
"""

from slotwise.client.config import Config
from slotwise.client.gaudi_env import read_gaudi_env
from slotwise.client.planner import PendingPlan, Planner, connect
from slotwise.client.timer import StepTimer
from slotwise.planner.cache_faults import CacheFault, CacheFaultError
from slotwise.planner.counts import PHASES
from slotwise.planner.errors import (
    ConfigError,
    InputError,
    MisuseError,
    SlotwiseError,
    StalePlanError,
    StepError,
    UnavailableError,
    VerificationError,
    WireError,
)
from slotwise.planner.layouts.ascend.batch import AscendBatch
from slotwise.planner.layouts.flat.batch import FlatBatch, ShardedBatch
from slotwise.planner.layouts.flat.dispatcher import agree, dispatch
from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.planner.plan import Batch, Plan
from slotwise.planner.settings.kv_group import KVGroup
from slotwise.planner.shape import Shape
from slotwise.planner.step import Agreed, Step
from slotwise.planner.verifier import Verifier, verify

__all__ = [
    "PHASES",
    "Agreed",
    "AscendBatch",
    "Batch",
    "CacheFault",
    "CacheFaultError",
    "Config",
    "ConfigError",
    "FlatBatch",
    "InputError",
    "KVGroup",
    "MisuseError",
    "PaddedBatch",
    "PendingPlan",
    "Plan",
    "Planner",
    "Shape",
    "ShardedBatch",
    "SlotwiseError",
    "StalePlanError",
    "Step",
    "StepError",
    "StepTimer",
    "UnavailableError",
    "VerificationError",
    "Verifier",
    "WireError",
    "agree",
    "connect",
    "dispatch",
    "read_gaudi_env",
    "verify",
]
