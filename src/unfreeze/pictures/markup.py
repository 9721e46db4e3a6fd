"""What all pictures share: escaping, the colours of both themes, and being shown and saved."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unfreeze._util.atomic import replacing
from unfreeze._util.text import columns, printable

SANS = "system-ui,-apple-system,'Segoe UI',Roboto,'Helvetica Neue',Arial,sans-serif"
MONO = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace"

# Colours follow the page's text, or are translucent, so one picture suits a light notebook and a dark one.
BLUE, ORANGE, GREEN, PURPLE, RED, GREY = "#3b82f6", "#f0842c", "#1fa971", "#9b6cf0", "#e5484d", "#8a919c"
INK = {"light": "#1c2128", "dark": "#e3e7ec"}
PAPER = {"light": "#ffffff", "dark": "#14171c"}

_LINE, _TINT, _MUTED = f"1px solid {GREY}40", f"{GREY}14", "color-mix(in srgb,currentColor 68%,transparent)"
_RULES = {
    "": f"font:14px/1.5 {SANS};font-variant-numeric:tabular-nums;text-align:left;max-width:1040px",
    "h1": "font-size:26px;font-weight:650;margin:0;overflow-wrap:anywhere",
    "h2": "font-size:17px;font-weight:650;margin:32px 0 10px",
    "code": f"font:12.5px {MONO};background:none;color:inherit;padding:0;overflow-wrap:anywhere",
    ".note,small,dt,thead th,figcaption span,.axis,summary": f"color:{_MUTED};font-weight:400",
    ".note": "margin:2px 0 10px",
    "dl": "display:flex;flex-wrap:wrap;gap:8px 32px;margin:16px 0",
    "dt,dd": "float:none;width:auto;margin:0;padding:0;overflow-wrap:anywhere",
    "dt,small": "font-size:12px",
    ".tiles,.charts": "display:grid;gap:16px;grid-template-columns:repeat(auto-fill,minmax(min(400px,100%),1fr))",
    ".tiles": "margin-top:20px;grid-template-columns:repeat(auto-fill,minmax(220px,1fr))",
    ".small": "grid-template-columns:repeat(auto-fill,minmax(260px,1fr))",
    ".tiles>div": f"background:{_TINT};border-radius:8px;padding:12px 16px;display:grid;overflow-wrap:anywhere",
    ".tiles b": "font-size:26px;font-weight:600;line-height:1.3",
    "figure": f"margin:0;padding:12px 12px 8px;border:{_LINE};border-radius:8px",
    "figcaption": "display:flex;flex-wrap:wrap;gap:0 16px;margin:0 4px 6px;font-size:13px;overflow-wrap:anywhere",
    "figcaption b": "margin-right:auto;font-weight:600",
    "figcaption i": "display:inline-block;width:14px;height:3px;border-radius:2px;margin:0 6px 3px 0",
    "figure svg": "display:block;width:100%;height:auto",
    "figure text": "fill:currentColor;opacity:.68;font-size:11px",
    ".gallery": "grid-template-columns:repeat(auto-fill,minmax(190px,1fr))",
    ".strip": "display:flex;gap:8px;margin-bottom:6px",
    ".strip div": "flex:1;min-width:0;text-align:center",
    ".strip img": "display:block;width:100%;border-radius:4px;image-rendering:pixelated",
    ".cases td": "vertical-align:top",
    ".cases td:first-child": "white-space:nowrap",
    ".tiles b span": f"color:{_MUTED};font-weight:400;font-size:16px",
    ".grid": f"stroke:{GREY}38",
    ".line": "fill:none;stroke-linejoin:round;stroke-linecap:round",
    ".pair": "display:flex;flex-wrap:wrap;gap:0 48px",
    ".pair>*": "flex:1 1 auto;min-width:0",
    ".pair .note": "width:0;min-width:max(100%,260px)",
    ".scroll": "overflow:auto",
    ".list": "max-height:560px",
    "table": "border-collapse:collapse;border:0;margin:0;font-size:13px;color:inherit;table-layout:auto",
    "table tbody tr,table tbody tr:hover": "background:none",
    ".list th,.list td": f"padding:5px 20px 5px 0;border:0;border-bottom:{_LINE};text-align:left",
    ".list .number": "text-align:right;padding:5px 0 5px 20px",
    "section .list table": "width:100%",
    ".matrix": "border-collapse:separate;border-spacing:2px",
    ".matrix td": "min-width:44px;height:44px;padding:0 2px;box-sizing:border-box;text-align:center;border-radius:4px",
    ".matrix th": "font-weight:400;white-space:nowrap;padding:2px 0;text-align:center;vertical-align:bottom",
    ".matrix th[scope=row]": "padding:0 8px 0 4px;text-align:right;vertical-align:middle",
    ".dense td": "min-width:30px;height:30px;font-size:12px",
    ".matrix .none": f"background:{_TINT};color:{GREY}",
    ".matrix .axis": "min-width:0;height:auto;font-size:12px",
    ".upright [scope=col] bdi,.side span": "display:inline-block;writing-mode:vertical-rl;text-orientation:sideways;"
    "transform:rotate(180deg)",
    ".chips": "display:flex;flex-wrap:wrap;gap:6px;margin:12px 0",
    ".chips span": f"background:{_TINT};border:{_LINE};border-radius:12px;padding:1px 10px;font-size:12px",
    "pre": f"font:12px/1.4 {MONO};color:inherit;background:none;margin:8px 0;padding:0;overflow:auto",
    "details": "margin-top:16px",
    "summary": "cursor:pointer;display:list-item;margin-bottom:8px",
}
_STYLE = "".join(
    f"{','.join(f'.unfreeze.unfreeze {one}' for one in selectors.split(','))}{{{rules}}}"  # twice, to beat a notebook's
    for selectors, rules in _RULES.items()
)


def text(value: object) -> str:
    """`value` as inert text, for an element or a quoted attribute of HTML or SVG."""
    return html.escape(printable(value))


def shortened(value: object, most: int) -> str:
    """At most `most` columns, of which most are from the end, where names differ."""
    line = printable(value)
    if columns(line) <= most:
        return line
    head, tail = line[: most // 3], line[-(most - most // 3 - 1) :]
    while columns(head) > most // 3:
        head = head[:-1]
    while columns(head + tail) >= most:
        tail = tail[1:]
    return f"{head}…{tail}"


def styled(body: str) -> str:
    """A fragment with its style, which reaches nothing else on a page."""
    return f'<div class="unfreeze"><style>{_STYLE}</style>{body}</div>'


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], numbers_from: int | None = None) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        first = len(cells) if numbers_from is None else numbers_from
        styles = [""] * first + [' class="number"'] * (len(cells) - first)
        marked = (f"<{tag}{style}><bdi>{text(cell)}</bdi></{tag}>" for cell, style in zip(cells, styles, strict=True))
        return f"<tr>{''.join(marked)}</tr>"

    body = "".join(line(row, "td") for row in rows)
    return f'<div class="scroll list"><table><thead>{line(headings, "th")}</thead><tbody>{body}</tbody></table></div>'


def standalone(selector: str) -> str:
    """The style that gives a file of its own the reader's theme."""
    light, dark = (f"{selector}{{color:{INK[theme]};background:{PAPER[theme]}}}" for theme in ("light", "dark"))
    return f"{light}@media(prefers-color-scheme:dark){{{dark}}}"


def page(title: str, body: str) -> str:
    """A whole document, whose policy forbids it to run or fetch anything."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\';img-src data:;'
        "style-src 'unsafe-inline'\">"
        f"<title>{text(title)}</title><style>:root{{color-scheme:light dark}}{standalone('html')}"
        f"body{{max-width:1040px;margin:0 auto;padding:32px 24px}}</style></head>\n<body>{body}</body></html>\n"
    )


def embedded(markup: str) -> str:
    """For a notebook, which would typeset a name between dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{markup}</div>'


def write(path: str | os.PathLike[str], content: str) -> None:
    with replacing(Path(path)) as file:
        file.write(content.encode())


@dataclass(frozen=True, repr=False)
class Page:
    """HTML that needs no other file and runs no script."""

    html: str
    """A fragment, to put into a page of your own."""
    title: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a whole document."""
        write(path, page(self.title, self.html))

    def _repr_html_(self) -> str:
        return embedded(self.html)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.title!r}>"
