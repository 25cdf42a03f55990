"""What the plain parts of a model file must look like. Layers and optimizers check their own arguments."""

import numbers
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Check, Expected, optional, sequence


def _anything(value: Any) -> Any:
    return value


def _mapping(check: Check) -> Check:
    def check_values(value: Any) -> Any:
        for key, item in checks.instance_of(dict, "a dict")(value).items():
            _text(key), check(item)
        return value

    return check_values


def _record(_may_lack: str = "", /, **fields: Check) -> Check:
    def check_fields(value: Any) -> Any:
        if _mapping(_anything)(value).keys() - {_may_lack} != fields.keys() - {_may_lack}:
            raise Expected(f"a dict of {', '.join(fields)}")
        for name, item in value.items():
            checks.checked("The file", name, item, fields[name])
        return value

    return check_fields


def _list(check: Check) -> Check:
    return lambda value: sequence(check)(checks.instance_of(list, "a list")(value))


def _tuple(*parts: Check) -> Check:
    def check(value: Any) -> Any:
        if len(checks.instance_of(tuple, "a tuple")(value)) != len(parts):
            raise Expected(f"a tuple of {len(parts)}")
        return [part(item) for part, item in zip(parts, value, strict=True)]

    return check


def _pair(first: Check, second: Check) -> Check:
    return lambda value: _tuple(first, second)(sequence(_anything)(value))


def _numbers(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise Expected("an array of numbers")
    return value


def _array(axes: int, kinds: str = "f") -> Check:
    def check(value: Any) -> Any:
        if _numbers(value).size and (value.ndim != axes or value.dtype.kind not in kinds):
            raise Expected(f"an array of {'floats' if kinds == 'f' else 'integers'} with {axes} axes")
        return value

    return check


def _float(value: Any) -> Any:
    """It need not be finite."""
    return value if isinstance(value, float) else checks.number()(value)


def _tree(value: Any) -> Any:
    """Of a formula's calls."""
    name, *parts = checks.instance_of(tuple, "a tuple")(value)
    leaves = {"column": _tuple(_text), "value": _tuple(_anything)}
    return leaves.get(_text(name), sequence(_tree))(tuple(parts))


def _name(value: Any) -> Any:
    """A text, or a class and a text."""
    return value if isinstance(value, str) else _tuple(_level, _text)(value)


def _log(value: Any) -> Any:
    return value if isinstance(value, numbers.Real | np.bool_ | str | None) else _numbers(value)


def _params(value: Any) -> Any:
    return checks.natural(_mapping(_log)(value).get("initial_epoch", 0))


def _place(value: Any) -> Any:
    """It starts with the epoch."""
    return checks.natural(next(iter(sequence(_log)(value)), None))


def _level(value: Any) -> Any:
    """An interval is (left, right, closed)."""
    if isinstance(value, tuple) and len(value) == 3 and _real(value[0]) <= _real(value[1]):
        return checks.one_of("left", "right", "both", "neither")(value[2])
    return value if isinstance(value, str) else _real(value)


_text, _real = checks.instance_of(str, "text"), checks.instance_of(numbers.Real, "a number")
_epochs = _list(checks.integer(0, 2**63 - 1))
_factor, _scaling = _pair(_text, sequence(_text)), optional(_pair(_numbers, _numbers))
_midway = _record("shuffles", place=_place, done=checks.count, tally=sequence(_real), shuffles=checks.natural)

SETTINGS = _record(loss=_anything, loss_weights=_anything, metrics=_anything, weighted_metrics=_anything)
PARTS = _mapping(_mapping(_anything))
SCORES = _mapping(_real)
HISTORY = _record(
    params=_params,
    epoch=_epochs,
    history=_mapping(_list(_log)),
    _logged_at=_mapping(_epochs),
    _midway=optional(_midway),
    _counters=_mapping(_mapping(optional(_real))),
)
ENCODING = _record(
    "takes_arrays",
    formula=optional(_text),
    terms=sequence(sequence(_factor)),
    levels=sequence(_pair(_factor, sequence(_level))),
    scaling=_scaling,
    responses=sequence(_factor),
    classes=optional(sequence(_level)),
    from_logits=checks.flag,
    response_scaling=_scaling,
    describes_output=checks.flag,
    takes_arrays=checks.flag,
)
_expression, _levels, _places = _tuple(_tree, _text), optional(_list(_level)), _list(checks.natural)
DESIGN = _record(
    formula=_text,
    readers=_mapping(
        _tuple(
            checks.one_of("levels", "number", "date", "clock"),
            _text,
            _text,
            optional(checks.flag),
            optional(_text),
            checks.flag,
        )
    ),
    variables=_list(_expression),
    terms=_list(sequence(checks.natural)),
    has_intercept=checks.flag,
    outcome=_record(
        response=_list(_expression),
        offsets=_list(_expression),
        weights=optional(_text),
        name=_text,
        parameter=_float,
        classes=_levels,
        centre=_float,
        scale=_float,
        censored=checks.integer(0, 1),
        start=_list(_float),
    ),
    features=_list(_tuple(_text, checks.natural, _level, _float, _levels, optional(_list(_float)), _levels)),
    blocks=_list(_list(_tuple(checks.natural, optional(_places)))),
    strict=sequence(_text),
    na_action=_text,
    scaling=_tuple(_array(1), _array(1)),
    members=checks.count,
    ending=optional(_text),
    describes_output=checks.flag,
)
#: What may hold a model, by its kind.
AROUND = {
    "feature_space": _record(),
    "fit": _record(
        history=_tuple(_mapping(_log), _mapping(_list(_float))),
        settings=_mapping(_anything),
        notes=_list(_text),
        count=checks.count,
        glm=optional(_tuple(_array(3), _array(3), _array(3), _list(_name), _array(2), _mapping(_float))),
        kept=optional(_tuple(_mapping(_anything), _anything, _array(1, "i"), optional(_array(1, "i")))),
        scores=_mapping(_float),
        calibration=optional(_tuple(_array(1), _array(1), _array(1))),
    ),
}


def checked(what: str, value: Any, schema: Check) -> Any:
    """`value` itself, and not the normal form that a check makes of it."""
    checks.checked("The file", what, value, schema)
    return value
