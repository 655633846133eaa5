"""Callers' text, as pages and reports show it."""

import re
from collections.abc import Mapping
from typing import Any

_HUB_CACHE = re.compile(r"models--([^/]+)(?:/snapshots/(\w{1,7})\w*)?/?")


def plain_text(value: str, limit: int = 80) -> str:
    """Cut short, and with characters that would hide or reorder it spelled out."""
    cut = value if len(value) <= limit else f"{value[: limit - 1]}…"
    return cut if cut.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cut)


def model_name(model: str, limit: int = 60) -> str:
    """Paths mostly differ near their ends, so a long one loses its middle. Hugging Face's cache has the hub's name."""
    if found := _HUB_CACHE.search(model):
        revision, rest = f"@{found[2]}" if found[2] else "", model[found.end() :]
        model = f"{found[1].replace('--', '/')}{revision}{'/' if rest else ''}{rest}"
    if len(model) > limit:
        model = f"{model[: limit // 4]}…{model[limit // 4 + 1 - limit :]}"
    return plain_text(model, limit)


def describe_config(settings: Mapping[str, Any]) -> str:
    model = settings.get("model")
    return f"Model {model_name(model)}, profile {settings['profile']}" if model else f"Profile {settings['profile']}"
