"""The general plugin."""


def register() -> None:
    pass
