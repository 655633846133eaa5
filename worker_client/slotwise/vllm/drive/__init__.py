"""The platform plugin."""


def platform() -> str | None:
    return None
