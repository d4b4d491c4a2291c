"""What an import tells the user."""

from dataclasses import dataclass, field


@dataclass
class Report:
    warnings: list[str] = field(default_factory=list)  # reasons why the result may not act as the original did
    no_equivalent: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def lacks(self, name: str, value: object, advice: str = "") -> None:
        self.no_equivalent.append(f"{name}: {value}{f' ({advice})' if advice else ''}")

    def lines(self) -> list[str]:
        """All but the warnings. Each is one printable line, so that a file's text cannot break out of a comment."""
        lines = []
        for title, entries in {"No equivalent in Treadle:": self.no_equivalent, "Notes:": self.notes}.items():
            lines += [title, *(f"  - {printable(entry)}" for entry in entries)] if entries else []
        return lines


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
