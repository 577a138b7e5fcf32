"""Write result tables into Markdown pages, between `<!-- table: NAME -->` and `<!-- end -->` markers."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

EXPERIMENTS_DIRECTORY = Path(__file__).resolve().parent
DOCS_DIRECTORY = EXPERIMENTS_DIRECTORY.parent / "docs"


def format_table(table: pd.DataFrame) -> str:
    """Format a table and its index as Markdown."""

    def format_cell(value: object) -> str:
        if isinstance(value, tuple):
            return " ".join(map(format_cell, value)).strip()
        return "" if pd.isna(value) else f"{value:.3f}" if isinstance(value, float) else str(value)

    table = table.reset_index()
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(format_cell, row))} |" for row in rows)


def _replace_table(page: Path, name: str, markdown: str) -> bool:
    """Replace the table `name` in `page`, and return whether the page has its marker."""
    pattern = rf"(?<=<!-- table: {re.escape(name)} -->\n).*?(?=<!-- end -->)"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    text, match_count = re.subn(pattern, lambda _: f"\n{markdown}\n\n", text, count=1, flags=re.DOTALL)
    if match_count:
        page.write_text(text, encoding="utf-8")
    return match_count > 0


def publish_tables(tables: Mapping[str, pd.DataFrame], page: Path | None) -> None:
    """Print each table and write it to the experiment's `page`, appending it if its marker is absent.

    If `page` is inside `experiments/`, the pages in `docs/` that have a table's marker are updated too.
    """
    for name, table in tables.items():
        markdown = format_table(table)
        print(f"\n{name}\n\n{markdown}")
        if page is None:
            continue
        if not _replace_table(page, name, markdown):
            with page.open("a", encoding="utf-8") as file:
                file.write(f"\n## {name}\n\n<!-- table: {name} -->\n\n{markdown}\n\n<!-- end -->\n")
        if page.resolve().is_relative_to(EXPERIMENTS_DIRECTORY):
            for docs_page in DOCS_DIRECTORY.glob("*.md"):
                _replace_table(docs_page, name, markdown)
