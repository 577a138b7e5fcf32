"""Write the manual's generated tables from schemas/ and `SelectionConfig`. Run it after changing either."""

import inspect
import re
from pathlib import Path

from lale_orbis.decisions.config import SelectionConfig
from lale_orbis.utils.schemas import describe_allowed_values, get_parameter_schemas, load_schema

PAGES = [Path(__file__).with_name(name) for name in ("reference.md", "method.md")]
_GENERATED_BLOCK = re.compile(r"(<!-- (schema|config): ([\w ]+) -->\n).*?(<!-- end -->)", flags=re.DOTALL)


def format_parameter_row(schema_name: str, parameter: str) -> str:
    schema = get_parameter_schemas(schema_name)[parameter]
    declaration = f"{parameter}={schema['default']!r}" if "default" in schema else parameter
    description = schema["description"]
    if parameter in load_schema(schema_name).get("relevantToOptimizer", []):
        low, high = (schema.get(f"{end}ForOptimizer", schema.get(end)) for end in ("minimum", "maximum"))
        description += f" Searched from {low} to {high}."
    allowed_values = ", ".join(dict.fromkeys(describe_allowed_values(schema).split(" or ")))
    return f"| `{declaration}` | {allowed_values} | {description} |"


def format_parameter_table(schema_name: str, earlier_rows: set[str]) -> str:
    """Format a schema's parameters. Those in `earlier_rows` are only named; the others are added to it."""
    lines, repeated_names = ["| Parameter | Values | Meaning |", "|---|---|---|"], []
    for parameter in get_parameter_schemas(schema_name):
        row = format_parameter_row(schema_name, parameter)
        if row not in earlier_rows:
            lines.append(row)
            earlier_rows.add(row)
        elif not any(parameter in get_parameter_schemas(shared) for shared in ("fairness_info", "goal")):
            repeated_names.append(f"`{parameter}`")
    if repeated_names:
        lines.append(f"\nAs above: {', '.join(repeated_names)}.")
    return "\n".join(lines)


def format_config_table(names: list[str]) -> str:
    """Format the named constants of `SelectionConfig`, with the descriptions from its docstring."""
    entries = re.findall(r"^(\w+) : .*\n((?: +.*\n?)+)", inspect.getdoc(SelectionConfig), flags=re.MULTILINE)
    descriptions = {name: " ".join(text.split()) for name, text in entries}
    rows = [f"| `{name}={getattr(SelectionConfig(), name)}` | {descriptions[name]} |" for name in names]
    return "\n".join(["| Constant | Meaning |", "|---|---|", *rows])


def render_page(path: Path) -> str:
    """Return the text of the page at `path`, with each generated block up to date."""
    earlier_rows: set[str] = set()

    def render_block(match: re.Match) -> str:
        opening, kind, argument, closing = match.groups()
        if kind == "config":
            return f"{opening}\n{format_config_table(argument.split())}\n\n{closing}"
        return f"{opening}\n{format_parameter_table(argument, earlier_rows)}\n\n{closing}"

    return _GENERATED_BLOCK.sub(render_block, path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page), encoding="utf-8")
