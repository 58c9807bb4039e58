"""Random functions that read random Python state by random paths, a random change, and torch.vmap as the
judge."""

import collections
import contextvars
import dataclasses
import functools
import os
import random
import threading
import types

import numpy as np
import pytest
import torch

from torch_linalg_ext import fuse

from .oracle import assert_agree, randn

MORE = 50 if os.environ.get("TORCH_LINALG_EXT_LONG") else 1


def defined(source, **names):
    """What the source calls `made`, in a module of its own."""
    module = types.ModuleType(f"state_{id(names)}")
    vars(module).update(names, functools=functools, dataclasses=dataclasses, torch=torch)
    exec(source, vars(module))
    return module


# A holder keeps a value. It returns itself, the text that reads the value from `{}`, and a way to replace it.


def attribute(value):
    box = types.SimpleNamespace(held=value, other=1)
    return box, "{}.held", functools.partial(setattr, box, "held")


def computed_attribute(value):
    box = types.SimpleNamespace(held_1=value)
    return box, "getattr({}, 'held_' + str(1))", functools.partial(setattr, box, "held_1")


def slot(value):
    box = defined("class made:\n __slots__ = ('held',)").made()
    box.held = value
    return box, "{}.held", functools.partial(setattr, box, "held")


def inherited(value):
    module = defined("class Base:\n held = [value]\nclass made(Base): pass", value=value)
    return (
        module.made(),
        "{}.held[0]",
        lambda new: setattr(random.choice([module.Base, module.made]), "held", [new]),
    )


def behind_a_property(value):
    box = defined("class made:\n @property\n def held(self): return self._held").made()
    box._held = value
    return box, "{}.held", functools.partial(setattr, box, "_held")


def behind_an_operator(value):
    module = defined(
        "class made:\n def __getitem__(self, key): return HELD\n def __neg__(self): return self[0]",
        HELD=value,
    )
    return module.made(), "(-{})", functools.partial(setattr, module, "HELD")


def behind_getattr(value):
    box = defined("class made:\n def __getattr__(self, name): return self.table[name]").made()
    box.table = {"held": value}
    return box, "{}.held", lambda new: box.table.update(held=new)


def item(value):
    box = random.choice([dict, collections.OrderedDict, collections.UserDict])(a=1, held=value)
    return (
        box,
        random.choice(["{}['held']", "{}.get('held')", "list({}.values())[-1]"]),
        lambda new: box.update(held=new),
    )


def last(value):
    box = random.choice([list, collections.deque])([0, value])
    return box, "{}[-1]", box.append


def module_variable(value):
    module = defined("def made(): return HELD", HELD=value)
    box, text = random.choice([(module, "{}.HELD"), (module.made, "{}()")])
    return box, text, functools.partial(setattr, module, "HELD")


def closure(value):
    def replace(new):
        nonlocal value
        value = new

    function = random.choice([lambda f: f, torch.no_grad(), functools.partial])(lambda: value)
    return function, "{}()", replace


def default(value):
    function = defined("def made(x=value): return x", value=value).made
    return function, "{}()", lambda new: setattr(function, "__defaults__", (new,))


def generator(value):
    module = defined("def made():\n yield HELD", HELD=value)
    return module.made, "next({}())", functools.partial(setattr, module, "HELD")


def cache(value):
    module = defined(
        f"@functools.lru_cache({random.choice([None, 4])})\ndef made(k): return HELD", HELD=value
    )
    return module.made, "{}(1)", lambda new: (setattr(module, "HELD", new), module.made.cache_clear())


def copied(value):
    box = defined("@dataclasses.dataclass\nclass made:\n held: object").made(value)
    return box, "dataclasses.replace({}).held", functools.partial(setattr, box, "held")


def in_a_module(value):
    box = defined("class made(torch.nn.Module):\n def forward(self): return self.held").made()
    box.held = value
    return box, "{}()", lambda new: (delattr(box, "held"), setattr(box, "held", new))


def thread_local(value):
    box = threading.local()
    box.held = value
    return box, "{}.held", functools.partial(setattr, box, "held")


def context_variable(value):
    box = contextvars.ContextVar("held")
    box.set(value)
    return box, "{}.get()", box.set


def opaque(value):
    box = np.empty(1, dtype=object)
    box[0] = value
    return box, "{}[0]", functools.partial(box.__setitem__, 0)


HOLDERS = [
    *(
        attribute,
        computed_attribute,
        slot,
        inherited,
        behind_a_property,
        behind_an_operator,
        behind_getattr,
        item,
        last,
    ),
    *(
        module_variable,
        closure,
        default,
        generator,
        cache,
        copied,
        in_a_module,
        thread_local,
        context_variable,
        opaque,
    ),
]
# A kind of value: how to make one, the text that uses it, and how to change it in place, if that is possible.
VALUES = [
    (lambda: random.random(), "x * {}", None),
    (lambda: random.randrange(2, 10**6), "x + {} % 1000", None),
    (lambda: random.choice(["sin", "cos", "tanh"]), "getattr(x, {})()", None),
    (lambda: random.choice([torch.sin, torch.cos, lambda x: -x]), "{}(x)", None),
    (lambda: randn(3), "x * {}", lambda value: value.add_(1)),
    (lambda: torch.nn.Parameter(randn()), "x * {}.item()", lambda value: value.data.add_(1)),
    (lambda: np.random.rand(3), "x * {}.sum()", lambda value: value.fill(random.random())),
    (lambda: {random.random()}, "x * sum({})", lambda value: value.add(random.random())),
    (
        lambda: torch.nn.LeakyReLU(random.random()),
        "{}(x)",
        lambda value: setattr(value, "negative_slope", random.random()),
    ),
]


def chain(make, holders):
    """The outermost holder, the text that reads the value, the value, and a way to replace each holder's
    content."""
    value = box = make()
    text, replacers = "{}", []
    for depth, holder in enumerate(holders):
        state = random.getstate()  # so that a new chain is read by the same text
        random.seed(depth)
        box, reader, replace = holder(box)
        random.setstate(state)
        text = text.format(reader)
        replacers.append(replace)
    return box, text, value, replacers


@pytest.mark.filterwarnings("ignore:.*traced at every call")
@pytest.mark.parametrize("group", range(4 * MORE))
def test_a_fused_function_is_never_stale(group, counts):
    changed = reused = 0
    for seed in range(25 * group, 25 * group + 25):
        random.seed(seed)
        (make, use, edit), holders = random.choice(VALUES), random.choices(HOLDERS, k=random.randint(1, 4))
        box, text, value, replacers = chain(make, holders)
        print("seed", seed, use.format(text.format("root")), [holder.__name__ for holder in holders])
        fn, x = defined(f"def made(x): return {use.format(text.format('root'))}", root=box).made, randn(5, 3)
        fused = fuse(fn, strict=True)
        for _ in range(4):
            fused(x)
            traces, before = counts.traces, torch.vmap(fn)(x)
            assert_agree(fused(x), before)
            reused += counts.traces == traces
            depth = random.randrange(len(holders))
            if edit and random.random() < 0.4:
                edit(value)
            else:
                inner, _, value, replacers[:depth] = chain(make, holders[:depth])
                replacers[depth](inner)
            after = torch.vmap(fn)(x)
            assert_agree(fused(x), after)
            changed += not torch.equal(before, after)
    assert changed > 50 and reused > 40  # or the seed has tested little
