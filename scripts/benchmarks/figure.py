"""What a benchmark section reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """A measured value, with the limit that it should meet if it has one."""

    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def misses(self) -> bool:
        too_high = self.at_most is not None and not self.value <= self.at_most
        return too_high or (self.at_least is not None and not self.value >= self.at_least)

    def __str__(self) -> str:
        limits = {"at most": self.at_most, "at least": self.at_least}
        notes = [f"{words} {limit:g}" for words, limit in limits.items() if limit is not None]
        notes += filter(None, ["MISSED" if self.misses else "", self.detail])
        return f"{self.name:<48}{self.value:>9.2f} {self.unit:<3} {'; '.join(notes)}".rstrip()
