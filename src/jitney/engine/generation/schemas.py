"""Prepares a JSON Schema for llguidance, which accepts a few that it would not hold an answer to."""

from typing import Any

from jitney.model.errors import JitneyError

# As `json.dumps` writes. Where whitespace is free, small models fill their budget with it, and no key is ever forced.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT = 2**53  # llguidance reads numbers as float64
_WRAPPER = {"name", "description", "strict", "schema"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
# llguidance's dates include the year 0, and February 29 of every year.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_REAL_DATE = [{"pattern": "^0{0,3}[1-9]"}, {"pattern": f"^(({_LEAP_YEAR})-|.{{5}}(1|0[^2]|02-([01]|2[^9])))"}]


def enforceable(schema: Any) -> dict[str, Any]:
    """A schema whose grammar allows only what `schema` does."""
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER:
        raise _refusal(
            "this is OpenAI's wrapper, which as a schema allows anything; pass what is under its key 'schema'"
        )
    whole = _tightened(schema if isinstance(schema, dict) else {"allOf": [schema]})
    style = whole.get("x-guidance", {})
    return whole | {"x-guidance": JSON_STYLE | style if isinstance(style, dict) else style}


def _tightened(schema: Any) -> Any:
    """Whatever is malformed passes through, for llguidance to name."""
    if isinstance(schema, list):
        return list(map(_tightened, schema))
    if not isinstance(schema, dict):
        return schema
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int | float) and least > max(1, len(required) if isinstance(required, list) else 0):
        raise _refusal(f"minProperties is {least}, but a grammar cannot stop a key from repeating; use required")
    result = {}
    for key, value in schema.items():
        if key in _SCHEMAS:
            value = _tightened(value)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _tightened(each) for name, each in value.items()}
        elif key in _INWARD and type(value) in (int, float):
            value = _bound(key, value)
        elif key in ("const", "enum"):
            _check_literal(key, value)
        if not (key == "uniqueItems" and value is False):
            result[key] = value
    if schema.get("format") in ("date", "date-time") and isinstance(others := result.get("allOf", []), list):
        result["allOf"] = others + _REAL_DATE
    return result


def _bound(key: str, value: float) -> float:
    if value * _INWARD[key] >= _EXACT:
        raise _refusal(f"{key} is {value}, and numbers beyond 2**53 lose their last digits")
    if _EXACT < abs(value) <= 2**63:
        return value * (1 - 2**-50)  # so that rounding cannot take it outward
    # llguidance may let a number equal an exclusive bound that is whole and on the side of zero, as in 0 < x <= 0.5.
    leaks = key.startswith("exclusive") and value % 1 == 0 and value * _INWARD[key] >= 0
    return value + _INWARD[key] * 1e-9 if leaks else value


def _check_literal(key: str, value: Any) -> None:
    if isinstance(value, int) and abs(value) > _EXACT:
        raise _refusal(f"{key} holds {value}, and numbers beyond 2**53 lose their last digits")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_literal(key, part)


def _refusal(reason: str) -> JitneyError:
    return JitneyError(f"the json_schema cannot be enforced: {reason}")
