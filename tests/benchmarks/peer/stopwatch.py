"""Times a step, and the share of it that is spent in chosen functions and arrays."""

from math import nan
from time import perf_counter

import torch


class Stopwatch:
    def __init__(self):
        self.seconds_left_out = 0.0
        self.patches = []  # (owner, name, original, timed)

    def leave_out_calls(self, owner, *names):
        """None of the functions may call another, or its time would be taken off twice."""
        for name in names:
            function = getattr(owner, name)
            self.patches.append((owner, name, function, self._timed(function)))

    def leave_out_indexing(self, owner, *names):
        """For arrays that are filled in the middle of a function that does other work too."""
        for name in names:
            array = getattr(owner, name)
            members = {
                "shape": array.shape,
                "__getitem__": staticmethod(self._timed(array.__getitem__)),
                "__setitem__": staticmethod(self._timed(array.__setitem__)),
            }
            self.patches.append((owner, name, array, type("TimedArray", (), members)()))

    def _timed(self, function):
        def timed(*args, **kwargs):
            start = perf_counter()
            result = function(*args, **kwargs)
            self.seconds_left_out += perf_counter() - start
            return result

        return timed

    def time(self, function, argument):
        """The call's result, its seconds, and those less the parts left out (NaN if none was chosen)."""
        self.seconds_left_out = 0.0
        # Some owners are modules, which other runners share, so the timers are in place for this call only.
        for owner, name, _, timed in self.patches:
            setattr(owner, name, timed)
        try:
            with torch.inference_mode():
                start = perf_counter()
                result = function(argument)
                total = perf_counter() - start
        finally:
            for owner, name, original, _ in self.patches:
                setattr(owner, name, original)
        return result, total, total - self.seconds_left_out if self.patches else nan
