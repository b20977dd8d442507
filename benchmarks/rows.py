"""What a contender measured, and how a row of the table judges it."""

import dataclasses
import math
import statistics

UNITS = ("s", "B", "%", "", "B/s", "/s")


@dataclasses.dataclass
class Result:
    """A number, a list of samples, or a dict of these. None stands for a contender that is not installed."""

    label: str
    data: object

    def __getitem__(self, key):
        return Result(self.label, None if self.data is None else self.data[key])

    def named(self, label):
        return Result(label, self.data)

    @property
    def samples(self):
        if self.data is None:
            return []
        return self.data if isinstance(self.data, list) else [self.data]

    @property
    def value(self):
        return statistics.median(self.samples) if self.samples else None


@dataclasses.dataclass
class Row:
    test: str
    area: str
    name: str
    unit: str
    ours: float | None
    peers: dict[str, float | None]
    target: float | None = None
    limit: float | None = None
    nbytes: int | None = None

    def __post_init__(self):
        if self.unit not in UNITS:
            raise ValueError(f"the unit {self.unit!r} is not one of {UNITS}")

    @property
    def is_rate(self):
        return self.unit.endswith("/s")

    @property
    def ranking(self):
        """The peers that ran, best first."""
        present = [label for label, value in self.peers.items() if value is not None]
        return sorted(present, key=self.peers.get, reverse=self.is_rate)

    @property
    def ratio(self):
        if self.ours is None or not self.ranking:
            return None
        best = self.peers[self.ranking[0]]
        above, below = (self.ours, best) if self.is_rate else (best, self.ours)
        if above == below:
            return 1.0
        return above / below if below > 0 else math.inf

    @property
    def verdict(self):
        if self.target is None and self.limit is None:
            return ""
        if self.ours is None or (self.target is not None and self.ratio is None):
            return "not run"
        ahead = self.target is None or self.ratio >= self.target
        within = self.limit is None or (self.ours >= self.limit if self.is_rate else self.ours <= self.limit)
        return "met" if ahead and within else "MISSED"

    def to_json(self):
        ratio = None if self.ratio == math.inf else self.ratio
        return {**dataclasses.asdict(self), "ratio": ratio, "verdict": self.verdict}

    @classmethod
    def from_json(cls, saved):
        return cls(*(saved[field.name] for field in dataclasses.fields(cls)))
