"""The header of a table that was laid out for people, below any title."""

from collections import Counter
from collections.abc import Sequence

SAMPLE_ROWS = 50  # The header is among these.
REPEATED_HEADER = "a second header, with other columns: save each part as a file of its own, and give them all"


def find_header(rows: Sequence[Sequence[str]]) -> int | None:
    """The first row that is over half full and reaches as far as the data, which a title does not."""
    filled = {place: [at for at, cell in enumerate(row) if cell.strip()] for place, row in enumerate(rows)}
    filled = {place: cells for place, cells in filled.items() if cells}
    if not filled:
        return None
    margin = min(cells[0] for cells in filled.values())
    reach = [cells[-1] + 1 - margin for cells in filled.values()]
    usual = max(Counter(reach).items(), key=lambda pair: (pair[1], pair[0]))[0]
    for order, (place, cells) in enumerate(filled.items()):
        named = len(cells) + (cells[0] == margin + 1)  # pandas and R leave the first column without a name.
        below = reach[order + 1 : order + 3]
        # The first rows may be narrower than the rest, if a column was added later.
        width = min(usual, max(below)) if len(below) > 1 and min(below) > 1 else usual
        if 2 * named > width and reach[order] >= width:
            return place
    return None


def column_names(header: Sequence[str]) -> list[str]:
    names = [name.strip() or f"column {at + 1}" for at, name in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"it has two columns named {repeated[0]!r}")
    return names
