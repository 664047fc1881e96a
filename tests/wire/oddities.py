ODD = [None, True, -1, 2**31 - 1, 0.5, "x", [], [1], {}, {"a": 1}]


def oddities(value):
    """Copies of a JSON value, with each of its parts in turn replaced by a value of every kind."""
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {name: odd} for name, item in value.items() for odd in oddities(item))
    elif isinstance(value, list):
        yield from ([*value[:at], odd, *value[at + 1 :]] for at, item in enumerate(value) for odd in oddities(item))
