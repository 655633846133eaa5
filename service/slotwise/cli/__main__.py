"""`python -m slotwise.cli`."""

from slotwise.cli import app

if __name__ == "__main__":
    app()
