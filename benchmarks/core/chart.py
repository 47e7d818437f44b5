"""Draws the rates as bars, each workload on a scale of its own."""

from html import escape

WIDTH, LEFT, LONGEST, ROW, GAP = 720, 210, 420, 17, 12


def draw(table, highlight):
    shapes, y = [], 40
    for workload, contenders in table.items():
        fastest = max(found["rate"] for found in contenders.values())
        shapes.append(_text(12, y, workload, 'font-weight="bold"'))
        for name, found in sorted(contenders.items(), key=lambda item: -item[1]["rate"]):
            length = max(1, round(LONGEST * found["rate"] / fastest))
            colour = "#1f77b4" if name == highlight else "#b8bec6"
            shapes += [
                _text(LEFT - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 4}" fill="{colour}"/>',
                _text(LEFT + length + 6, y, f"{found['rate']:,.0f}"),
            ]
            y += ROW
        y += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
            'font-family="sans-serif" font-size="12" fill="#222">',
            f'<rect width="{WIDTH}" height="{y}" fill="white"/>',
            _text(12, 10, "Requests or tokens a second, on the same Triton core and models"),
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x, y, text, attributes=""):
    return f'<text x="{x}" y="{y + 11}" {attributes}>{escape(text)}</text>'
