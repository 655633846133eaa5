"""The layouts. Each folder holds one, behind the `Layout` of `interface.py`."""

from slotwise.planner.layouts.ascend.layout import AscendLayout
from slotwise.planner.layouts.flat.layout import FlatLayout
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.layouts.padded.layout import PaddedLayout
from slotwise.planner.settings.fields import Settings

LAYOUTS: tuple[type[Layout], ...] = AscendLayout, FlatLayout, PaddedLayout  # The first that takes a config has it.
PADDING_CAUSES = tuple(dict.fromkeys(cause for layout in LAYOUTS for cause in layout.causes))


def layout_of(config: Settings) -> Layout:
    return next(layout for layout in LAYOUTS if layout.takes(config))(config)


def foreign_settings(name: str) -> list[str]:
    """The settings that mean nothing where a config's `layout` is `name`."""
    return [*dict.fromkeys(setting for layout in LAYOUTS if layout.name != name for setting in layout.settings)]


def has_buckets(name: object) -> bool:
    """For settings that are not yet a config. `name` is their `layout`."""
    return any(layout.has_buckets for layout in LAYOUTS if layout.name == name)
