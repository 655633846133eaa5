"""How long a worker that can plan alone waits for its sidecar."""

from time import monotonic

_LONGEST_WAIT_S = 0.02
# Up to this, a wait is the ordinary cost of a sidecar: on a busy machine it may have to queue for a core.
_PROMPT_S = 0.01
_PROMPT_MEAN_S, _MEAN_WEIGHT = 0.005, 1 / 64  # But not at every step.
# Longer waits draw on an allowance, which grows by this share of the time that passes.
_SHARE = 0.005
_MOST_SAVED_S = 0.05


class Patience:
    """A rare late plan costs one wait. A sidecar that is often late is soon not waited for at all."""

    def __init__(self, timeout_s: float, can_plan_alone: bool) -> None:
        self.longest_s = min(timeout_s, _LONGEST_WAIT_S) if can_plan_alone else timeout_s
        self._can_plan_alone, self._mean_s = can_plan_alone, 0.0
        self._full_at = 0.0  # When the allowance will be whole again.
        self.waited_s = 0.0

    def is_spent(self) -> bool:
        return (self._full_at - monotonic()) * _SHARE > _MOST_SAVED_S - _LONGEST_WAIT_S

    def charge(self, started: float) -> float:
        """For a wait that has just ended. Returns its length."""
        now = monotonic()
        waited_s = now - started
        self.waited_s += waited_s
        charged_s = min(waited_s, self.longest_s)  # Any more is this process's own lack of a core.
        self._mean_s += (charged_s - self._mean_s) * _MEAN_WEIGHT
        if self._can_plan_alone and (charged_s > _PROMPT_S or self._mean_s > _PROMPT_MEAN_S):
            self._full_at = max(self._full_at, now) + charged_s / _SHARE
        return waited_s
