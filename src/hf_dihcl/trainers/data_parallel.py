"""Exchange values between the processes that train on different rows."""

import pickle
from dataclasses import dataclass
from typing import Any, Self

from accelerate.utils import gather_object

# Under NCCL a gathered object passes through the device, so one round carries at most this many bytes in total.
MAX_ROUND_BYTES = 2**24


@dataclass(frozen=True)
class DataParallelGroup:
    """The processes that train on different rows. With tensor parallelism, `replica_count` processes share a batch."""

    index: int = 0
    size: int = 1
    replica_count: int = 1

    @classmethod
    def from_trainer(cls, trainer: Any) -> Self:
        args, replica_count = trainer.args, trainer.get_tp_size()
        return cls(args.process_index // replica_count, args.world_size // replica_count, replica_count)

    def gather(self, value: Any) -> list[Any]:
        """Return `value` from each member. Every process must call this."""
        if (process_count := self.size * self.replica_count) == 1:
            return [value]
        data, chunk_size = pickle.dumps(value), MAX_ROUND_BYTES // process_count
        sizes, first_chunks = zip(*gather_object([(len(data), data[:chunk_size])]), strict=True)
        later_rounds = [
            gather_object([data[start : start + chunk_size]]) for start in range(chunk_size, max(sizes), chunk_size)
        ]
        chunks_by_process = list(zip(first_chunks, *later_rounds, strict=True))
        return [pickle.loads(b"".join(chunks)) for chunks in chunks_by_process[:: self.replica_count]]
