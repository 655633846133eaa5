"""A config's measured times: their totals, its warm-up, and a bounded sample of its steps to fit and compare on."""

import random
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from slotwise.stats.timed_steps import MAX_PASSES, MAX_STEP_US, PROMPT, Count, Untimed, Work

MAX_SAMPLES = 4096


class WarmUp(NamedTuple):
    """Of capturing or compiling all shapes."""

    microseconds: Count
    memory_bytes: Count | None


class Sample(NamedTuple):
    order: (
        Count  # Among the timed steps. Neighbours share the machine's moods, so errors are worked out over stretches.
    )
    microseconds: Annotated[Count, Field(gt=0, le=MAX_STEP_US)]
    passes: Annotated[tuple[Work, ...], Field(min_length=1, max_length=MAX_PASSES)]


class Stratum(NamedTuple):
    num_steps: Count
    samples: Annotated[list[Sample], Field(min_length=1)]


class StoredTimes(BaseModel):
    steps: Count = 0
    microseconds: Count = 0
    warm_up: WarmUp | None = None
    strata: list[Stratum] = []


class StepTimes:
    """Steps of about one size form a stratum, and each stratum has its own even sample. So rare shapes are kept."""

    def __init__(self, max_samples: int = MAX_SAMPLES) -> None:
        self.steps = self.microseconds = 0
        self.warm_up: WarmUp | None = None
        self._strata: dict[object, Stratum] = {}
        self._max_samples = self._per_stratum = max_samples
        self._num_samples, self._rng = 0, random.Random(0)

    def add(self, step: Untimed, microseconds: int) -> None:
        self.steps, self.microseconds = self.steps + 1, self.microseconds + microseconds
        if step.is_first_run or not step.passes:
            return
        key, sample = _stratum_of(step.passes), Sample(self.steps, microseconds, step.passes)
        num_steps, samples = self._strata.get(key) or (0, [])
        if num_steps == len(samples) < self._per_stratum:
            samples.append(sample)
            self._num_samples += 1
        elif (at := int(self._rng.random() * (num_steps + 1))) < len(samples):
            samples[at] = sample
        self._strata[key] = Stratum(num_steps + 1, samples)
        self._thin()

    def merge(self, other: "StepTimes") -> None:
        """The other's steps count as later ones. Its strata stay apart, since their samples have other weights."""
        for num_steps, samples in other._strata.copy().values():
            later = [each._replace(order=self.steps + each.order) for each in samples]
            self._strata[len(self._strata)] = Stratum(num_steps, later)
            self._num_samples += len(later)
        self.steps, self.microseconds = self.steps + other.steps, self.microseconds + other.microseconds
        self.warm_up = self.warm_up or other.warm_up

    def weighted(self) -> Iterator[tuple[float, Sample]]:
        """Each sample, behind the number of steps that it stands for."""
        for num_steps, samples in self._strata.copy().values():
            yield from ((num_steps / len(samples), each) for each in samples.copy())

    def to_dict(self) -> dict[str, Any]:
        strata = [(num_steps, samples.copy()) for num_steps, samples in self._strata.copy().values()]
        return {"steps": self.steps, "microseconds": self.microseconds, "warm_up": self.warm_up, "strata": strata}

    @classmethod
    def from_stored(cls, stored: StoredTimes) -> "StepTimes":
        times = cls()
        times.steps, times.microseconds, times.warm_up = stored.steps, stored.microseconds, stored.warm_up
        times._strata = {at: each for at, each in enumerate(stored.strata) if each.num_steps}
        return times

    def _thin(self) -> None:
        while self._num_samples > self._max_samples and self._per_stratum > 1:
            self._per_stratum = self._per_stratum * 3 // 4
            for key, (num_steps, samples) in self._strata.copy().items():
                if len(samples) > self._per_stratum:
                    self._num_samples -= len(samples) - self._per_stratum
                    self._strata[key] = Stratum(num_steps, self._rng.sample(samples, self._per_stratum))


def _stratum_of(passes: tuple[Work, ...]) -> object:
    last = passes[-1]
    if len(passes) == 1:
        return last.family, last.graph_mode, (last.tokens**4).bit_length()  # Four to an octave.
    return sum(each.tokens for each in passes if each.family == PROMPT).bit_length(), last.tokens.bit_length()
