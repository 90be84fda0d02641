"""The parameter reference is current, and the docstrings behind it are complete."""

import inspect

from scripts import generate_reference

PUBLIC_OBJECTS = dict(generate_reference.iterate_public_objects())


def test_parameter_reference_is_up_to_date():
    stored_page = generate_reference.OUTPUT_PATH.read_text(encoding="utf-8")
    assert stored_page == generate_reference.render_reference(), "Run `make reference`."


def test_every_public_parameter_is_documented():
    undocumented = [
        f"{name}({parameter})"
        for name, value in PUBLIC_OBJECTS.items()
        for parameter in generate_reference.get_parameter_defaults(value)
        if not parameter.startswith("_") and parameter not in generate_reference.get_parameter_descriptions(value)
    ]
    assert undocumented == []


def test_every_public_function_documents_its_result():
    undocumented = [
        name
        for name, value in PUBLIC_OBJECTS.items()
        if inspect.isfunction(value) and {"Returns", "Yields"}.isdisjoint(generate_reference.parse_docstring(value)[1])
    ]
    assert undocumented == []
