"""The one place where tuning asks which layout a config has."""

from slotwise.analysis.tuning.bucket_tuner import BucketTuner
from slotwise.analysis.tuning.interface import Tuner
from slotwise.analysis.tuning.size_tuner import AscendTuner, OneListTuner, TwoListTuner
from slotwise.planner.config import Config


def tuner_of(config: Config) -> Tuner:
    if config.layout == "padded":
        return BucketTuner(config)
    if config.uses_acl:
        return AscendTuner(config)
    return TwoListTuner(config) if config.has_two_graph_lists else OneListTuner(config)
