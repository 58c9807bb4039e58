"""Splits the tests into a quick sample and the rest. With neither option, pytest runs them all.

A test function's *cover* has every value of each of its parameters, but not every combination.

--sample runs each function's cover. It takes only n cases of one marked `costly(n)`, and a quarter of those
on the GPU's stand-ins. --rest runs what that leaves of the covers, and some of the other combinations.
Whether a case runs depends only on its own function's cases, and on the seed.
"""

import collections
import hashlib

import pytest

_EMULATED_STEP = 4
_SHARE_OF_COMBINATIONS = 0.3


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only the quick sample of the tests")
    parser.addoption("--rest", metavar="SEED", help="run a random part of what --sample leaves out")


def pytest_configure(config):
    config.addinivalue_line("markers", "costly(n): the quick sample takes only n of this test's cases")


def _draw(*words):
    """A number in [0, 1) that is the same in every process."""
    return int.from_bytes(hashlib.sha256(" ".join(words).encode()).digest()[:6], "big") / 2**48


def _cover(cases):
    """Few names of `cases` whose sets have all the values between them, those that add the most first."""
    names = sorted(cases, key=_draw)
    chosen, seen = [], set()
    for least in range(max(map(len, cases.values()), default=0), 0, -1):
        for name in names:
            if len(cases[name] - seen) >= least:
                chosen.append(name)
                seen |= cases[name]
    return chosen or names


def _key(value):
    return repr(value) if isinstance(value, (str, int, float)) else id(value)


def _choose(items):
    """The sample and the cover of one function's cases."""
    real, emulated = {}, {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        cases = emulated if getattr(parameters.get("backend"), "emulated", False) else real
        cases[item.nodeid] = {(name, _key(value)) for name, value in parameters.items()}
    costly = items[0].get_closest_marker("costly")
    most = costly.args[0] if costly else None
    first, second = (_cover(real), _cover(emulated)) if real else (_cover(emulated), [])
    return first[:most] + second[:most][::_EMULATED_STEP], first + second


@pytest.hookimpl(tryfirst=True)  # before -k, which must not change the sample
def pytest_collection_modifyitems(config, items):
    seed = config.getoption("rest")
    if not config.getoption("sample") and seed is None:
        return
    functions = collections.defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for cases in functions.values():
        sample, cover = _choose(cases)
        if config.getoption("sample"):
            kept.update(sample)
        if seed is not None:
            drawn = [case.nodeid for case in cases if _draw(seed, case.nodeid) < _SHARE_OF_COMBINATIONS]
            kept.update({*cover, *drawn}.difference(sample))
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in kept])
    items[:] = [item for item in items if item.nodeid in kept]
