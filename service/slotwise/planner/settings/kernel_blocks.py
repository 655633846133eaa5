"""The kernel block sizes that the 310P's paged attention can take."""

from slotwise.planner.errors import ConfigError
from slotwise.planner.settings.kv_group import KVGroup

_SIZES = 128, 64
_MAX_ELEMENTS = 16384  # Kernel block size times head size.
_USUAL_HEAD_SIZE = 128


def with_kernel_blocks(groups: tuple[KVGroup, ...], head_size: int | None) -> tuple[KVGroup, ...]:
    """Each attention group with its own size if it names one, and else the largest that fits."""
    head_size = head_size or _USUAL_HEAD_SIZE
    fitted = []
    for index, group in enumerate(groups):
        sizes = [group.kernel_block_size] if group.kernel_block_size else list(_SIZES)
        usable = [size for size in sizes if group.block_size % size == 0 and size * head_size <= _MAX_ELEMENTS]
        if not usable and not group.recurrent:
            raise ConfigError(
                f"no kernel block size fits: none of {sizes} both divides block_size {group.block_size} and, times "
                f"head_size {head_size}, is at most {_MAX_ELEMENTS}",
                f"{index}.kernel_block_size",
            )
        fitted.append(group if group.recurrent else group.model_copy(update={"kernel_block_size": usable[0]}))
    return tuple(fitted)
