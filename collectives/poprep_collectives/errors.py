"""What can go wrong between ranks. The session core translates these into PopART's exceptions."""


class GroupingError(ValueError):
    """A stride, size or assignment does not partition the replicas."""


class CollectiveError(Exception):
    """The ranks cannot carry on together."""


class RankLeftError(CollectiveError):
    """A rank exited while this one was waiting for its data."""

    def __init__(self, rank: int, label: str) -> None:
        super().__init__(f"MPI rank {rank} left the job while its peers were waiting for it in {label}.")
        self.rank = rank
