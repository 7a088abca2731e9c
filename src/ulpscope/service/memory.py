"""Handing memory back to the system, which the allocators would otherwise keep for reuse."""

import pyarrow as pa


def hand_back_spare() -> None:
    """Each thread has its own spare memory, so a server's would add up over its visitors."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()  # C's allocator, which NumPy and PyTorch use too
