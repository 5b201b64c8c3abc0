"""Time several trainers in alternation, so that a change in the speed of the machine affects all alike."""

import gc
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context

import torch
from transformers import PrinterCallback, Trainer

TIME_SLICE_SECONDS = 0.05


def time_gpu_runs(builders: list[Callable[[str], Trainer]]) -> list[float]:
    """Return the wall-clock seconds of one `train` after another, since a GPU works on while its process is stopped."""
    seconds = []
    for build_trainer in builders:
        with tempfile.TemporaryDirectory() as directory:
            trainer, start_time = build_trainer(directory), time.perf_counter()
            trainer.train()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start_time)
    return seconds


def time_interleaved(builders: list[Callable[[str], Trainer]]) -> list[float]:
    """Return the CPU seconds of each trainer's whole `train`. Each builder takes an output directory.

    Each trainer has a process of its own, since trainers that share a heap cause each other's page faults.
    """
    context = get_context("fork")
    seconds = context.RawArray("d", len(builders))

    def time_training(index: int) -> None:
        # Otherwise every run would inherit one layout of the heap, and so repeat its luck with page faults.
        _blocks = [bytearray(size) for size in random.Random().choices(range(2**20), k=32)][::2]
        with tempfile.TemporaryDirectory() as directory:
            trainer = builders[index](directory)
            trainer.remove_callback(PrinterCallback)
            gc.collect()  # copies the parent's pages before the clock starts
            os.kill(os.getpid(), signal.SIGSTOP)
            start_time = time.process_time()
            trainer.train()
            seconds[index] = time.process_time() - start_time

    processes = [context.Process(target=time_training, args=(index,)) for index in range(len(builders))]
    try:
        for process in processes:
            process.start()
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        while running := [process for process in processes if process.is_alive()]:
            for process in running:
                os.kill(process.pid, signal.SIGCONT)
                process.join(TIME_SLICE_SECONDS)
                if process.is_alive():
                    os.kill(process.pid, signal.SIGSTOP)
    finally:
        for process in filter(context.Process.is_alive, processes):
            process.kill()
    if any(exit_codes := [process.exitcode for process in processes]):
        raise RuntimeError(f"A timed process failed. The exit codes are {exit_codes}.")
    return list(seconds)
