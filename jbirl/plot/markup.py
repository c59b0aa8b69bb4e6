"""The pieces of a self-contained HTML page. Each escapes the text that it is given."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from jbirl.plot.canvas import POSTERIOR, as_png

STYLE = f"""
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 1000px;
  margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
h2 {{ margin-top: 1.8em; border-bottom: 1px solid #ddd }}
nav a {{ margin-right: 1em; color: {POSTERIOR}; display: inline-block }}
img {{ max-width: 100%; display: block; margin: 1em auto }}
dl {{ display: grid; grid-template-columns: minmax(6em, max-content) 1fr; gap: 0.2em 1.5em }}
dt {{ color: #666 }}
dd {{ margin: 0 }}
pre {{ background: #f4f4f4; padding: 1em; white-space: pre-wrap }}
.good, .caution, .alarm {{ padding: 0.7em 1em; border-left: 4px solid #2e7d32; background: #edf7ed }}
.caution {{ border-color: #b26a00; background: #fff6e5 }}
.alarm {{ border-color: #c62828; background: #fdecea }}
.table {{ max-height: 26em; overflow: auto; margin: 1em 0 1.5em; border-bottom: 1px solid #ccc }}
table {{ border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ padding: 0.25em 0.7em; text-align: right; border-bottom: 1px solid #eee; overflow-wrap: normal }}
th {{ position: sticky; top: 0; background: #f4f4f4 }}
.label {{ text-align: left; min-width: 7em; max-width: 22em; overflow-wrap: anywhere }}
@media print {{ .table {{ max-height: none }} }}
"""
# The browser itself then refuses scripts and anything from the network.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Caution(str):
    """The markup of a check that failed. The page repeats its `text` at the top."""

    text: str


def page(title: str, lead: str, sections: dict[str, list[str]]) -> str:
    """`lead` and each section's pieces are markup from the functions below."""
    anchors = {heading: _anchor(heading) for heading in sections}
    links = "".join(f'<a href="#{anchor}">{escape(heading)}</a>' for heading, anchor in anchors.items())
    body = "\n".join(
        "\n".join([f'<h2 id="{anchors[heading]}">{escape(heading)}</h2>', *pieces])
        for heading, pieces in sections.items()
    )
    html = (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        f"<title>{escape(title)}</title>\n<style>{STYLE}</style>\n</head>\n"
        f"<body>\n<h1>{escape(title)}</h1>\n{lead}\n<nav>{links}</nav>\n{body}\n</body>\n</html>\n"
    )
    # ASCII survives whichever encoding the page is saved in.
    return html.encode("ascii", "xmlcharrefreplace").decode()


def paragraph(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>' if kind else f"<p>{escape(text)}</p>"


def caution(text: str) -> Caution:
    markup = Caution(paragraph(text, "caution"))
    markup.text = text
    return markup


def cautions_in(sections: dict[str, list[str]]) -> list[str]:
    """Each again, with a link to its section."""
    return [
        f'<p class="caution"><a href="#{_anchor(heading)}">{escape(heading)}</a>: {escape(piece.text)}</p>'
        for heading, pieces in sections.items()
        for piece in pieces
        if isinstance(piece, Caution)
    ]


def _anchor(heading: str) -> str:
    return escape(heading.lower().replace(" ", "-"))


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def facts(entries: dict[str, str]) -> str:
    items = "".join(f"<dt>{escape(name)}</dt><dd>{escape(fact)}</dd>" for name, fact in entries.items())
    return f"<dl>{items}</dl>"


def image(figure: Figure, description: str) -> str:
    encoded = base64.b64encode(as_png(figure, compression=6)).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> str:
    """A table that scrolls under its header. The first `labels` columns are text, and the rest numbers."""

    def line(cells: Sequence[str], tag: str) -> str:
        kinds = [' class="label"'] * labels + [""] * (len(cells) - labels)
        parts = (f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    body = "\n".join(line(row, "td") for row in rows)
    whole = f"<table><thead>{line(header, 'th')}</thead>\n<tbody>{body}</tbody></table>"
    return f'<div class="table" tabindex="0">{whole}</div>'
