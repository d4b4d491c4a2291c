"""YAML as configs use it: plain data, with numbers read as people write them, and within limits."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from engine.errors import ConfigError

MOST_BYTES, MOST_VALUES, DEEPEST = 1_000_000, 50_000, 32
TOO_DEEP = f"is nested over {DEEPEST} levels deep, the limit for a config"

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# YAML 1.1 would read 1e-3 as text, 010 as eight, 1:30 as ninety and 2024-01-01 as a date.
_NUMBERS = {
    "int": rf"[-+]?(?:{_DIGITS}(?:[eE]\+?(?:1[0-8]|0?[0-9]))?|0x[0-9a-fA-F]+)",
    "float": rf"[-+]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|\.(?i:inf|nan))",
}

_NEVER_OFF = ("env", "kwargs", "run", "eval", "replay", "policy", "model", "collect", "learn", "explore", "normalize")

_SLIPS = {
    rb"^ *\t": "Indent with spaces, not tabs.",
    rb"\xc2\xa0": "Replace its no-break spaces with plain ones.",
    rb"^```": "Take out the ``` lines.",
}


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own table)
        first: [(tag, pattern) for tag, pattern in rules if tag.removeprefix(_TAG) in ("null", "bool", "merge")]
        for first, rules in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """A mapping comes here first with its keys as written. After that it has those of its `<<` too."""
        if node not in self._checked:
            self._checked.add(node)
            lines: dict[Any, int] = {}
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                name = key.value if key.tag == f"{_TAG}merge" else self.construct_object(key)
                if name in lines:
                    raise _fault(key, f"duplicate key '{key.value}', first given on line {lines[name]}. Keep one")
                lines[name] = key.start_mark.line + 1
            node.value = [(key, value) for key, value in node.value if not _is_empty_group(key, value)]
        super().flatten_mapping(node)


def _is_empty_group(key: yaml.Node, value: yaml.Node) -> bool:
    """A key whose settings were commented out. YAML would read it as null, and so wipe those of the preset."""
    if value.tag != f"{_TAG}null" or value.value:
        return False
    if str(key.value).rpartition(".")[2] not in _NEVER_OFF:
        raise _fault(key, f"'{key.value}' has no value. Write null to turn it off, or take the line out")
    return True


class _Dumper(yaml.CSafeDumper):
    """Quotes any text that `_Loader`, or another reader of YAML, would take for something else."""


def _whole_number(loader: Any, node: yaml.ScalarNode) -> int:
    if "x" in node.value:
        return int(node.value, 16)
    digits, _, exponent = node.value.lower().partition("e")
    return int(digits) * 10 ** int(exponent or 0)


for _kind, _pattern in _NUMBERS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(rf"{_pattern}\Z"), list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", _whole_number)


def parse(text: bytes, source: str) -> Any:
    """The data in a YAML text. `source` says where that is from, for messages."""
    if len(text) > MOST_BYTES:
        raise ConfigError(f"Cannot read {source}: it is over {MOST_BYTES:,} bytes, the limit for a config.")
    try:
        _check_events(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"Cannot read {source}{_explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"Cannot read {source}: {error.reason} at byte {error.position}. Save it as UTF-8.") from None
    except ValueError as error:  # a number with more digits than Python converts
        raise ConfigError(f"Cannot read {source}: {error}") from None


def _explain(error: yaml.MarkedYAMLError, text: bytes) -> str:
    place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    context = (
        f" ({error.context} on line {error.context_mark.line + 1})" if error.context and error.context_mark else ""
    )
    is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
    hints = [f" {hint}" for pattern, hint in _SLIPS.items() if is_syntax and re.search(pattern, text, re.MULTILINE)]
    return f"{place}: {error.problem}{context}.{''.join(hints)}"


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


@dataclass
class _Extent:
    """The size of a part of a document, with its aliases expanded."""

    values: int = 1
    characters: int = 0
    levels: int = 0


def _check_events(text: bytes) -> None:
    """Refuse tags, and what is past the limits once its aliases are expanded, before anything is built."""
    anchors: dict[str | None, _Extent] = {}
    unclosed: list[tuple[str | None, _Extent]] = [(None, _Extent(values=0))]
    for event in yaml.parse(text, _Loader):
        if (tag := getattr(event, "tag", None)) is not None:
            raise _fault(event, f"a config has no tags, and '{tag}' is one. Quote text that begins with !")
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, _Extent(levels=1)))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = unclosed.pop()
            anchors[anchor] = extent
            _add(extent, unclosed[-1][1])
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = _Extent(characters=len(event.value))
            _add(anchors[event.anchor], unclosed[-1][1])
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _fault(
                    event, f"*{event.anchor} should follow the whole of &{event.anchor}. Quote it if it is text"
                )
            _add(anchors[event.anchor], unclosed[-1][1])
        if problem := _past_limits([extent for _, extent in unclosed]):
            raise _fault(event, problem)


def _add(part: _Extent, whole: _Extent) -> None:
    whole.values += part.values
    whole.characters += part.characters
    whole.levels = max(whole.levels, part.levels + 1)


def _past_limits(unclosed: list[_Extent]) -> str | None:
    """`unclosed` is the document, and each collection that is still being read."""
    if len(unclosed) - 2 + unclosed[-1].levels > DEEPEST:
        return f"it {TOO_DEEP}"
    if sum(extent.values for extent in unclosed) > MOST_VALUES:
        return f"it has over {MOST_VALUES:,} values with its aliases expanded, the limit for a config"
    if sum(extent.characters for extent in unclosed) > MOST_BYTES:
        return f"it is over {MOST_BYTES:,} bytes with its aliases expanded, the limit for a config"
    return None


def _fault(where: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
