"""Finds the sequence that kills the shards, without blaming those that ran beside it.

Whatever was in flight at a crash is a suspect until it gets past the place where it stood. One crash changes nothing
else. A suspect that is in flight at another runs alone from then on, and two crashes alone make it the accused. It is
convicted only once the next shards have run the canary, a harmless sequence, so shards that die of anything convict
nobody. The canary also follows shards that died before they had shown that they work. So however many killers come and
go, the launcher keeps hearing of working shards, and does not take them for a crash loop.
"""

from dataclasses import dataclass

from shoal_proto.shard_pb2 import Sampling
from shoal_router.scheduling.sequence import Sequence

# A replay gives one token from its prompt pass alone, so a few more are needed to show that decoding works too.
_PROOF_TOKENS = 4
_CRASHES_ALONE = 2
# A token of prompt, one from the prompt pass, and one from decoding.
_CANARY_LENGTH = 3


@dataclass(slots=True)
class _Record:
    # The position that clears it.
    mark: int = 0
    num_crashes: int = 0
    num_alone: int = 0


class Suspects:
    def __init__(self) -> None:
        self.convicted: Sequence | None = None
        self._records: dict[Sequence, _Record] = {}
        self._accused: Sequence | None = None
        self._canary: Sequence | None = None

    def __bool__(self) -> bool:
        return bool(self._records or self._canary)

    def note_crash(self, positions: dict[Sequence, int], was_alone: bool, doubts_shards: bool) -> None:
        """`positions` has how far each sequence in flight was being fed."""
        if self._canary:
            del self._canary.tokens[1:]
            return
        for sequence, position in positions.items():
            record = self._records.setdefault(sequence, _Record())
            record.mark = max(record.mark, position + _PROOF_TOKENS)
            record.num_alone += was_alone and record.num_crashes > 0
            record.num_crashes += 1
            if record.num_alone == _CRASHES_ALONE:
                self._accused = sequence
        if self._accused or doubts_shards:
            self._canary = Sequence([0], _CANARY_LENGTH, [], Sampling())

    def note_progress(self, sequence: Sequence, position: int) -> None:
        if (record := self._records.get(sequence)) and position >= record.mark:
            del self._records[sequence]

    def forget(self, sequence: Sequence) -> None:
        """For a sequence that has finished or been withdrawn."""
        self._records.pop(sequence, None)
        if sequence is self._canary:
            self.convicted, self._accused, self._canary = self._accused, None, None
        elif sequence is self._accused:
            self._accused = None
        elif sequence is self.convicted:
            self.convicted = None

    def to_isolate(self) -> Sequence | None:
        """The sequence that must have the shards to itself, if any. A convicted one must be withdrawn first."""
        return self._canary or next((each for each, record in self._records.items() if record.num_crashes > 1), None)
