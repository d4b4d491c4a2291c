"""One block of an RL Zoo file, as plain data."""

from pathlib import Path

import yaml

from engine.config import yaml_text
from engine.errors import ConfigError, did_you_mean

_TAG = "tag:yaml.org,2002:"
_NUMBERS = (f"{_TAG}float", f"{_TAG}int")
_SAVED = f"{_TAG}python/object/apply:collections.OrderedDict"  # the config.yml beside a model that the Zoo trained


def read_block(path: Path, env_id: str, is_atari: bool) -> tuple[str, dict[str, object]]:
    """The name of the block that the Zoo would take for this environment, and what is in it."""
    try:
        name, node = _chosen(path, _composed(path), env_id, is_atari)
        _drop_tags(node, set())
        # The other blocks stay unread, as they may hold what a config cannot. This one brings its anchors along.
        text = yaml.serialize(node, Dumper=yaml.BaseDumper, encoding="utf-8")
    except RecursionError:
        raise ConfigError(f"{path} {yaml_text.TOO_DEEP}.") from None
    block = yaml_text.parse(text, f"the block {name} of {path}")
    if not isinstance(block, dict):
        raise ConfigError(f"In {path}, {name} should hold `key: value` settings (got {block!r}).")
    return name, {str(key): value for key, value in block.items()}


def _composed(path: Path) -> yaml.Node | None:
    """Nodes only: no object is built, whatever the tags ask for."""
    try:
        with path.open("rb") as file:
            text = file.read(yaml_text.MOST_BYTES + 1)
        if len(text) > yaml_text.MOST_BYTES:
            raise ConfigError(f"Cannot read {path}: it is over {yaml_text.MOST_BYTES:,} bytes, the limit for a config.")
        node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    return node


def _chosen(path: Path, root: yaml.Node | None, env_id: str, is_atari: bool) -> tuple[str, yaml.Node]:
    if root is not None and root.tag == _SAVED:
        return env_id, _as_mapping(path, root)
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} is not an RL Zoo file, which has a block of settings for each environment.")
    blocks = {str(key.value): value for key, value in root.value}
    for name in (env_id, env_id.rpartition(":")[2], *["atari"] * is_atari, "default"):
        if name in blocks:
            return name, blocks[name]
    hint = did_you_mean(env_id, blocks) or f" It has {', '.join(list(blocks)[:20]) or 'none'}."
    raise ConfigError(f"{path} has no block for {env_id}, and none named default.{hint}")


def _as_mapping(path: Path, saved: yaml.Node) -> yaml.Node:
    match saved.value:
        case [yaml.SequenceNode(value=pairs)] if all(
            isinstance(pair, yaml.SequenceNode) and len(pair.value) == 2 for pair in pairs
        ):
            return yaml.MappingNode(f"{_TAG}map", [tuple(pair.value) for pair in pairs])
    raise ConfigError(f"{path} holds an OrderedDict that is not a list of pairs.")


def _drop_tags(node: yaml.Node, seen: set[yaml.Node]) -> None:
    """Treadle reads 1e5 as a number without `!!float`. A tag that names a Python object leaves only its name."""
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, yaml.ScalarNode):
        if node.tag.startswith(f"{_TAG}python/name:"):
            node.value, node.style = node.tag.rpartition(":")[2], "'"
        elif node.tag in _NUMBERS:
            node.style = None
        elif node.tag != f"{_TAG}str":
            return
        elif not node.value and node.style is None:
            node.value = "null"
        node.tag = f"{_TAG}str"
        return
    if node.tag == f"{_TAG}python/tuple":
        node.tag = f"{_TAG}seq"
    for child in node.value:
        for each in child if isinstance(child, tuple) else [child]:
            _drop_tags(each, seen)
