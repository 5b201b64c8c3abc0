"""The progress bar of long steps."""

from collections.abc import Iterable

from tqdm.auto import tqdm


def track_progress[T](items: Iterable[T], description: str, unit: str, total: int | None = None) -> Iterable[T]:
    """Return `items` under a progress bar that appears after a second, and disappears at the end."""
    return tqdm(items, description, total, leave=False, unit=unit, delay=1)
