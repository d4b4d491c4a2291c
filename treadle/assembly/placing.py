"""Putting stages before, after or in place of others, also inside containers such as `update_loop`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from engine import ConfigError
from engine.errors import did_you_mean
from engine.notices import log
from engine.runner.declaration import Middleware, Void, declaration_of, name_of
from treadle.assembly.building import AddedStage, inner_stages
from treadle.assembly.supplies import Supplies


@dataclass(eq=False)
class _Node:
    stage: Middleware
    name: str
    inner: list["_Node"] | None = None
    policy: str | None = None  # among several, the one whose data it works on
    follows: "_Node | None" = field(default=None, repr=False)  # the stage that it was placed after


class Layout:
    """A pipeline that is being put together. `supplies` gives those of one policy among several, or of the run."""

    def __init__(
        self, stages: Iterable[Middleware], ending: Iterable[Middleware], supplies: Callable[[str | None], Supplies]
    ) -> None:
        self._nodes, self._supplies = [_node(stage, None) for stage in stages], supplies
        self._ending = [_node(stage, None) for stage in ending]

    def names(self) -> list[str]:
        return [node.name for _, node in _walk([self._nodes, self._ending])]

    def add(self, stages: Sequence[AddedStage]) -> None:
        """In order, but that one may be placed by another that is listed after it."""
        waiting = list(stages)
        replaced = {each.settings.replace for each in stages}
        while waiting:
            ready = [each for each in waiting if each.settings.place is None or self._anchors(each)]
            if not ready:
                raise self._absent(waiting)
            # A stage is replaced last, so that others can still be placed by it.
            chosen = next((each for each in ready if not self._is_awaited(each, waiting)), ready[0])
            waiting.remove(chosen)
            self._add(chosen, is_replaced=chosen.name in replaced - {chosen.settings.replace})

    def stages(self) -> list[Middleware]:
        return [_built(node) for node in [*self._nodes, *self._ending]]

    def _is_awaited(self, added: AddedStage, waiting: Sequence[AddedStage]) -> bool:
        others = [each.settings for each in waiting if each is not added]
        return added.settings.replace is not None and any(added.settings.replace in (e.before, e.after) for e in others)

    def _add(self, added: AddedStage, is_replaced: bool) -> None:
        if added.is_configured and added.name in self.names() and added.settings.replace != added.name:
            raise ConfigError(
                f"{added.key}: the pipeline has a stage of that name. "
                f"Choose another, or set {added.key}.replace={added.name}."
            )
        if added.settings.place is None:
            self._nodes.append(self._new(added, None, self._nodes, is_replaced))
            return
        for siblings, anchor in self._anchors(added):
            index, node = siblings.index(anchor), self._new(added, anchor.policy, siblings, is_replaced)
            if added.settings.replace is not None:
                _warn_of_idle_settings(added, anchor)
                siblings[index] = node
            elif added.settings.before is not None:
                siblings.insert(index, node)
            else:
                node.follows = anchor
                while index + 1 < len(siblings) and _comes_with(siblings[index + 1], anchor):
                    index += 1
                siblings.insert(index + 1, node)

    def _new(self, added: AddedStage, policy: str | None, siblings: list[_Node], is_replaced: bool) -> _Node:
        if is_replaced:
            return _Node(Void(), added.name, policy=policy)
        own = [each for _, each in _walk([siblings, self._nodes]) if each.policy == policy]
        declarations = filter(None, (declaration_of(each.stage) for each in own))
        buffer_ = next((each.arguments["buffer_"] for each in declarations if "buffer_" in each.arguments), None)
        return _node(added.build(self._supplies(policy).plus(buffer_=buffer_)), policy)

    def _anchors(self, added: AddedStage) -> list[tuple[list[_Node], _Node]]:
        """One, or with several agents one among each policy's stages. `NAME#2` is the second of that name."""
        place, anchor = added.settings.place or ("", "")
        name, _, number = anchor.partition("#")
        by_policy: dict[str | None, list[tuple[list[_Node], _Node]]] = {}
        for siblings, node in _walk([self._nodes, self._ending]):
            if node.name == name and (None in (added.policies, node.policy) or node.policy in (added.policies or ())):
                by_policy.setdefault(node.policy, []).append((siblings, node))
        several = any(len(found) > 1 for found in by_policy.values())
        if several and place == "replace":
            raise ConfigError(f"{added.key}.replace: several stages are named {name}. Write a recipe of your own.")
        if several and not number:
            raise ConfigError(f"{added.key}.{place}: several stages are named {name}. Write '{name}#1' or '{name}#2'.")
        index = int(number or 1) - 1 if (number or "1").isdecimal() else -1
        return [found[index] for found in by_policy.values() if 0 <= index < len(found)]

    def _absent(self, waiting: Sequence[AddedStage]) -> ConfigError:
        later = {each.name for each in waiting}
        added = next((each for each in waiting if (each.settings.place or ("", ""))[1] not in later), waiting[0])
        place, anchor = added.settings.place or ("", "")
        names = list(dict.fromkeys(self.names()))
        if anchor in later:
            return ConfigError(
                f"{added.key}.{place}: {' and '.join(sorted(later))} go in a circle. Name one of {', '.join(names)}."
            )
        if not added.is_configured:
            return ConfigError(
                f"{added.key} puts {added.name} {place.replace('replace', 'in place of')} {anchor}, but the pipeline "
                f"has no such stage. Give the recipe that, or {added.name} itself."
            )
        return ConfigError(
            f"{added.key}.{place}: the pipeline has no stage '{anchor}'.{did_you_mean(anchor, names)} "
            f"Its stages are {', '.join(names)}."
        )


def _warn_of_idle_settings(added: AddedStage, old: _Node) -> None:
    """A stage that is handed `cfg` has settings there, which its replacement cannot read without it."""
    declaration = declaration_of(old.stage)
    if added.is_configured and declaration and "cfg" in declaration.arguments and not added.names_config():
        log.warning(
            f"{added.key} takes the place of {old.name} and does not name `cfg`, so that one's settings are idle."
        )


def _node(stage: Middleware, policy: str | None) -> _Node:
    inner, declaration = inner_stages(stage), declaration_of(stage)
    if inner is None or declaration is None:
        return _Node(stage, name_of(stage), policy=policy)
    if "policies" not in declaration.arguments:
        return _Node(stage, name_of(stage), [_node(each, policy) for each in inner], policy)
    own = declaration.arguments["name"]
    return _Node(stage, f"{name_of(stage)}({own})", [_node(each, own) for each in inner], policy)


def _walk(lists: Iterable[list[_Node]]) -> Iterator[tuple[list[_Node], _Node]]:
    for siblings in lists:
        for node in siblings:
            yield siblings, node
            yield from _walk([node.inner or []])


def _comes_with(node: _Node, anchor: _Node) -> bool:
    return node.follows is not None and (node.follows is anchor or _comes_with(node.follows, anchor))


def _built(node: _Node) -> Middleware:
    """A container is made again if its stages have changed."""
    inner, declaration = tuple(map(_built, node.inner or ())), declaration_of(node.stage)
    if node.inner is None or inner == inner_stages(node.stage) or declaration is None or declaration.factory is None:
        return node.stage
    arguments = inspect.signature(declaration.factory).bind_partial()
    arguments.arguments.update(declaration.arguments, stages=inner)
    return declaration.factory(*arguments.args, **arguments.kwargs)
