"""A program that takes some of torch's private names away, as a later release might, and then trains in each mode."""

import json
import logging
import sys
from types import ModuleType

import torch

SHORT = ("dqn", "run.env_steps=200", "policy.learn.warmup_steps=100", "policy.learn.grad_clip=1", "eval.episodes=1")


def rename_modules():
    """What torch has imported keeps the module that it found, as it would after a change of name."""
    for name in ("_python_dispatch", "_pytree"):
        sys.modules[f"torch.utils.{name}"] = empty = ModuleType(name)
        setattr(torch.utils, name, empty)


def rename_attribute(owner, name):
    """Torch's own code still finds it."""
    usual = owner.__getattribute__

    def guarded(self, asked):
        if asked == name and not sys._getframe(1).f_globals["__name__"].startswith("torch"):
            raise LookupError(f"{owner.__name__} has no {name}")  # after an AttributeError, torch would look again
        return usual(self, asked)

    owner.__getattribute__ = guarded


def remove_foreach():
    for name in dir(torch):
        if name.startswith("_foreach_") and name != "_foreach_norm":  # which torch itself calls for Treadle
            delattr(torch, name)


CHANGES = {
    "_python_dispatch": rename_modules,
    "_unsafe_view": lambda: rename_attribute(type(torch.ops.aten), "_unsafe_view"),
    "_cdata": lambda: rename_attribute(torch.UntypedStorage, "_cdata"),
    "_foreach_": remove_foreach,
    "_schema": lambda: rename_attribute(type(torch.ops.aten.mm.default), "_schema"),
}


def main():
    for name in sys.argv[1:]:
        CHANGES[name]()

    import treadle
    from engine import ConfigError
    from policies.execution import compile_plan

    logging.basicConfig(format="%(message)s")
    compile_plan.WORTHWHILE_UPDATES = 1
    outcomes = {}
    for mode in ("false", "auto", "true"):
        try:
            outcomes[mode] = treadle.train(*SHORT, f"run.compile={mode}", progress=False).weights_sha256
        except ConfigError as error:
            outcomes[mode] = str(error)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
