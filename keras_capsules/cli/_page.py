"""The parts of a self-contained HTML page. All text passes through `escaped`."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_capsules._common.text import printable
from keras_capsules._common.types import Array

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
p { color: #444c56 }
.wide { overflow-x: auto }
table { border-collapse: collapse; overflow-wrap: normal }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #e6e9ed; text-align: left }
.number { text-align: right; font-variant-numeric: tabular-nums }
td.tile { padding: .15rem }
img { max-width: 100% }
td img { display: block; width: 4rem; max-width: none; image-rendering: pixelated }
"""


class Markup(str):
    """HTML that this module has made."""


def escaped(text: object) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def page(title: str, parts: Iterable[Markup]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escaped(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escaped(title)}</h1>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )


def section(heading: str, caption: str, *parts: Markup) -> Markup:
    return Markup(f"<h2>{escaped(heading)}</h2>\n<p>{escaped(caption)}</p>\n{''.join(parts)}")


def table(rows: Sequence[Mapping[str, Any]], numbers: Iterable[str] = ()) -> Markup:
    """`numbers` names the columns to align on the right."""
    styles = dict.fromkeys(numbers, ' class="number"')

    def line(tag: str, row: Mapping[str, Any]) -> str:
        cells = (f"<{tag}{styles.get(key, '')}>{escaped(row[key])}</{tag}>" for key in row)
        return f"<tr>{''.join(cells)}</tr>\n"

    lines = [line("th", {key: key for key in rows[0]}), *(line("td", row) for row in rows)]
    return Markup(f'<div class="wide"><table>\n{"".join(lines)}</table></div>')


def picture(figure: Any, description: str) -> Markup:
    """Leaves the figure's text to the browser, which has fonts for more scripts."""
    import matplotlib

    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", dpi=120, metadata={"Date": None})
    return _image("svg+xml", content, description)


def thumbnail(rgb: Array, description: str) -> Markup:
    from PIL import Image

    image, content = Image.fromarray(np.round(rgb * 255).astype("uint8")), io.BytesIO()
    image.thumbnail((128, 128))
    image.save(content, "PNG")
    return _image("png", content, description)


def image_rows(rows: Mapping[str, Array]) -> Markup:
    """Takes RGB images under the heading of each row."""

    def line(heading: str, images: Array) -> str:
        cells = "".join(f'<td class="tile">{thumbnail(each, heading)}</td>' for each in images)
        return f"<tr><th>{escaped(heading)}</th>{cells}</tr>\n"

    return Markup(
        f'<div class="wide"><table>\n{"".join(map(line, rows, rows.values()))}</table></div>'
    )


def _image(kind: str, content: io.BytesIO, description: str) -> Markup:
    data = base64.b64encode(content.getvalue()).decode()
    return Markup(f'<img alt="{escaped(description)}" src="data:image/{kind};base64,{data}">')
