"""Draws the README's plot from the first table of docs/performance.md.

python -m benchmarks.race_plot
"""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"Baton, 16 bits": "#8fb8e0", "Baton, int8": "#4a8ccb", "Baton, int4": "#0b5cad"}
COLOURS |= {"vLLM, float32": "#555555", "llama.cpp, Q8_0": "#999999", "llama.cpp, Q4_0": "#cccccc"}
UNITS = {"prefill": "prompt tokens/s", "stall": "ms, lower is better"}


def first_table(text: str) -> list[dict[str, str]]:
    lines = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), text.splitlines()))
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    races = first_table((DOCS / "performance.md").read_text())
    figure = Figure(figsize=(12, 3), layout="constrained")
    for axes, race in zip(figure.subplots(1, len(races)), races, strict=True):
        figures = [float(race[name].replace(",", "")) for name in COLOURS]
        bars = axes.bar(list(COLOURS), figures, color=[*COLOURS.values()])
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
        name = race["Race"].strip("`")
        axes.set(title=name, xlabel=UNITS.get(name, "output tokens/s"), xticks=[], yticks=[])
        axes.margins(y=0.12)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(bars, COLOURS, loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(DOCS / "race.png", dpi=110)


if __name__ == "__main__":
    main()
