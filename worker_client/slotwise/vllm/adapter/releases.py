"""The supported releases of vLLM, and what to say about an engine that cannot be read."""

import sys
from importlib import metadata

OLDEST, NEWEST = "0.26", "0.36"


def installed_release() -> str:
    """The version of the vLLM that this process runs, or "unknown". This never imports vLLM, which takes seconds."""
    if version := getattr(sys.modules.get("vllm"), "__version__", None):
        return str(version)
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return "unknown"


def explain(error: BaseException) -> str:
    """One sentence that names the release, what was missing from it, and the supported range."""
    release = installed_release()
    engine = "this vLLM of unknown release" if release == "unknown" else f"vLLM {release}"
    return f"Slotwise supports vLLM {OLDEST} to {NEWEST}, and cannot read {engine}: {_problem(error)}"


def _problem(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    # Python's own words for a missing attribute or import name it. Those for a missing key are only the key.
    return text if text and isinstance(error, AttributeError | ImportError) else f"{type(error).__name__}: {text}"
