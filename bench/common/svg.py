"""The shapes that the plots are made of."""

from html import escape

WIDTH = 760
BLUE, ORANGE, INK, FAINT = "#1f77b4", "#d9822b", "#24292f", "#d0d7de"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def upright(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}"/>'


def document(title: str, note: str, shapes: list[str], height: int) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" '
            f'fill="{INK}">',
            f"<title>{escape(title)}</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            text(16, 28, title, 'font-size="16" font-weight="bold"'),
            text(16, 50, note),
            *shapes,
            "</svg>\n",
        ]
    )
