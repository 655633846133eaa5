"""`slotwise generate`."""


def generate() -> None:
    raise NotImplementedError
