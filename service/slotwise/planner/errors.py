"""Every error that Slotwise raises on purpose."""

import reprlib

from pydantic import ValidationError

from slotwise.planner.limits import MAX_ID_LENGTH


class SlotwiseError(Exception):
    """The base of all Slotwise errors."""


class InputError(SlotwiseError, ValueError):
    """Input was refused, and nothing changed."""

    def __init__(self, problem: str, field: str | None = None, req_id: str | None = None) -> None:
        # An error must fit in the 8 KB of headers that carry a gRPC status.
        if req_id is not None and len(req_id) > MAX_ID_LENGTH:
            req_id = f"{req_id[:40]}..."
        super().__init__(problem, field, req_id)
        self.problem = problem
        self.field = field
        self.req_id = req_id

    def __str__(self) -> str:
        request = None if self.req_id is None else f"request {brief(self.req_id)}"
        return ": ".join(part for part in (request, self.field, self.problem) if part)


class ConfigError(InputError):
    """A config or an option is unusable."""


class StepError(InputError):
    """A step cannot be planned."""


class NoRoomError(StepError):
    """A plan needs more bytes than its pipeline has been given room for."""

    def __init__(self, num_bytes: int) -> None:
        super().__init__(f"would make a plan of {num_bytes} bytes or more", "requests")
        self.num_bytes = num_bytes


class WireError(InputError):
    """Bytes are short or garbled."""


class OutOfTurnError(WireError):
    """A step's number is not the next one, so the sidecar needs the worker's whole state."""


class FileError(SlotwiseError):
    """A recording, trace or config file cannot be used."""

    def __init__(self, problem: object, line: int | None = None) -> None:
        super().__init__(str(problem) if line is None else f"line {line}: {problem}")


class UnavailableError(SlotwiseError, ConnectionError):
    """The sidecar is absent, late or full, or cannot listen."""


class MisuseError(SlotwiseError, RuntimeError):
    """A planner was called from two threads at once, in a forked child, or past a step that was interrupted."""


class StalePlanError(SlotwiseError):
    """A block table was asked for after a later step had changed the blocks."""


class VerificationError(SlotwiseError):
    """A plan breaks one of the rules."""


def brief(value: object) -> str:
    """Quote a caller's value, escaped and cut to a length that fits in a message."""
    quoter = reprlib.Repr()
    quoter.maxstring = 100
    return quoter.repr(value)


def first_problem(error: ValidationError) -> tuple[str, str | None]:
    """The problem and field of pydantic's first complaint, an unknown key before any other."""
    errors = error.errors(include_url=False)
    first = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
    cause = first.get("ctx", {}).get("error")
    path = [str(part) for part in first["loc"]]
    if isinstance(cause, InputError):
        problem = cause.problem
        path += [cause.field] if cause.field else []
    elif first["type"] == "extra_forbidden":
        problem = "unknown key"
    elif first["type"] == "missing":
        problem = "is required"
    else:
        problem = f"{first['msg'].removeprefix('Input ')}, not {brief(first['input'])}"
    return problem, field_name(".".join(path)) if path else None


def field_name(key: object) -> str:
    """A caller's key as it may stand in a message."""
    return key if isinstance(key, str) and key.isprintable() and len(key) <= 60 else brief(key)
