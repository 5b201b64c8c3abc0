"""Run code without changing the random numbers that training draws."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserve_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit, on the CPU and on `device`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def hash_random_state() -> int:
    """Return a value that changes whenever a global CPU generator is drawn from."""
    return hash((random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()))


@contextmanager
def seed_random_state(entropy: list[int]) -> Iterator[None]:
    """Seed the global CPU generators from `entropy` for the duration of the context, and restore them on exit."""
    seed = hash(tuple(entropy)) % 2**32
    with preserve_random_state():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
