"""The Jinja environment of the templates in `templates/`."""

import base64
from typing import Any

import jinja2

from captioner.report import formats, latex, layout

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("captioner.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters |= {
    "markdown_table": formats.format_markdown_table,
    "md": formats.escape_markdown,
    "tabulars": latex.format_tabulars,
    "tex": latex.escape_latex,
    "tex_path": latex.escape_latex_path,
    "layout": layout.compute_layout,
    "row_label": layout.format_row_label,
    "base64": lambda content: base64.b64encode(content).decode(),
}


def render_template(name: str, /, **context: Any) -> str:
    return _ENVIRONMENT.get_template(name).render(context)
