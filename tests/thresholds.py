"""Shows that a test fails without the thresholds that it is there for."""

import contextlib
import functools

import pytest


@contextlib.contextmanager
def changed(limits, **values):
    before = {name: getattr(limits, name) for name in values}
    vars(limits).update(values)
    try:
        yield
    finally:
        vars(limits).update(before)


def guards(limits, **without):
    """The test must pass, and must fail once any one of these thresholds has the value given."""

    def decorate(test):
        @functools.wraps(test)
        def with_and_without(*arguments, **named):
            test(*arguments, **named)
            for name, value in without.items():
                with changed(limits, **{name: value}), contextlib.suppress(AssertionError):
                    test(*arguments, **named)
                    pytest.fail(f"it also passes with {name}={value}")

        return with_and_without

    return decorate
