"""Rewrites the table of keys in docs/config.md from the schema and from the comments of configs/base.yaml."""

import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from negaposi_recipe.config.schema import Config

ROOT = Path(__file__).parent.parent
PAGE_PATH, TABLE_HEADER = ROOT / "docs/config.md", "| Key | Default | Values | Meaning |\n|---|---|---|---|\n"


def list_accepted_values(section_type: type = Config, prefix: str = "") -> Iterator[tuple[str, str]]:
    for item in filter(lambda item: item.metadata, fields(section_type)):
        if "section" in item.metadata and not item.metadata["optional"]:
            yield from list_accepted_values(item.metadata["section"], f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, rule.description if (rule := item.metadata.get("rule")) else ""


def render_page() -> str:
    entries, section = {}, ""
    text = (ROOT / "configs/base.yaml").read_text()
    for indent, name, default, comment in re.findall(r"^( *)(\w+): ?([^#\n]*?) ?(?:# (.*))?$", text, re.M):
        section = section if indent else name
        entries[f"{section}.{name}" if indent else name] = default, comment
    rows = (
        f"| `{key}` | `{entries[key][0]}` | {values} | {entries[key][1]} |\n" for key, values in list_accepted_values()
    )
    return PAGE_PATH.read_text().partition(TABLE_HEADER)[0] + TABLE_HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
