import pytest

from engine import WiringError, stage
from tests.helpers import run


@stage(writes=["advice"])
def adviser(text="go"):
    return lambda ctx: setattr(ctx, "advice", text)


@stage(reads=["advice"])
def listener():
    return lambda ctx: ctx.advice


@stage()
class Quiet:
    def __call__(self, ctx):
        pass


def plain_factory(cfg):
    return lambda ctx: None


def defaulted_factory(rate=0.1):
    return lambda ctx: None


def two_argument_factory(cfg, buffer_):
    return lambda ctx: None


def never(ctx):
    pytest.fail("a stage ran before the wiring was refused")


@pytest.mark.parametrize("factory", [adviser, listener, Quiet, plain_factory, defaulted_factory, two_argument_factory])
def test_an_uncalled_factory_is_named_before_the_first_step(factory):
    with pytest.raises(WiringError, match=rf"use {factory.__name__}\(\.\.\.\)"):
        run(never, factory)


def test_a_factory_that_looks_like_a_stage_is_caught_by_what_it_returns():
    def disguised(rate):
        return lambda ctx: None

    with pytest.raises(WiringError, match=r"use disguised\(\.\.\.\)"):
        run(disguised)


def test_things_that_are_not_stages_are_refused():
    async def awaited(ctx):
        pass

    with pytest.raises(WiringError, match="None is not a stage"):
        run(never, None)
    with pytest.raises(WiringError, match="awaited is async"):
        run(never, awaited)


def test_a_field_must_be_written_before_it_is_read():
    assert run(adviser(), listener()).advice == "go"
    with pytest.raises(WiringError, match=r"listener reads ctx\.advice, which no earlier stage writes"):
        run(listener(), adviser())


def test_an_undeclared_stage_or_the_starting_context_may_supply_a_field():
    assert run(lambda ctx: setattr(ctx, "advice", "stay"), listener()).advice == "stay"
    assert run(listener(), advice="wait").advice == "wait"
