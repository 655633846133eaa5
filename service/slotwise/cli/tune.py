"""`slotwise tune`."""


def tune() -> None:
    raise NotImplementedError
