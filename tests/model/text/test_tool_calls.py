import pytest

from jitney.model.text.tool_calls import XML, ToolCall


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        (None, 7),
        ({"properties": None}, 7),
        ({"properties": {"x": {"type": "integer", "enum": None, "anyOf": None}}}, 7),
        ({"properties": {"x": {"type": "string", "enum": None}}}, "7"),
    ],
)
def test_nulls_in_a_tools_schema_count_as_absent(parameters, value):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert XML.calls("<function=f><parameter=x>7</parameter></function>", tools) == [ToolCall("f", {"x": value})]
