"""Validating user input against pydantic models, with error messages that name the key and the fix."""

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from robustseg.errors import combine_errors, suggest_choice


def validate_content[Schema: BaseModel](
    schema: type[Schema], content: object, source: object, context: object = None
) -> Schema:
    """Return `content` as a `schema` instance, or raise one UserError with every error, naming `source`.

    The validators of `schema` receive `context`.
    """
    try:
        return schema.model_validate(content, context=context)
    except ValidationError as error:
        messages = [f"{source}: {_format_error(details, schema)}" for details in error.errors()]
        raise combine_errors(messages) from None


def _format_error(details: ErrorDetails, schema: type[BaseModel]) -> str:
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    match details["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'. {suggest_choice(key, schema.model_fields, max_count=3)}"
        case "missing":
            return f"'{key}' is missing or incomplete. Add it."
        case "value_error":
            return f"{key}: {details['ctx']['error']}" if key else str(details["ctx"]["error"])
        case _:
            return f"{key or 'the content'} is {details['input']!r:.80}. {details['msg']}."


def parse_list(value: object) -> object:
    """Return the items of a `value` in command-line list syntax, such as `0.5,2`, `[a, b]` or one number.

    A `value` that is neither text nor a number is returned unchanged.
    """
    if not isinstance(value, str | int | float):
        return value
    return [item.strip("'\"") for item in str(value).strip("[]() ").replace(",", " ").split()]
