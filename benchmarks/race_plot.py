"""Draws the README's plot from the first table of docs/performance.md.

python -m benchmarks.race_plot
"""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"Baton, `--prefill 0`": "#0b5cad", "vLLM": "#777777", "llama.cpp": "#bbbbbb"}
UNITS = {"prefill": "prompt tokens/s", "stall": "ms, lower is better"}


def first_table(text: str) -> list[dict[str, str]]:
    lines = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), text.splitlines()))
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    races = first_table((DOCS / "performance.md").read_text())
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, race in zip(figure.subplots(1, len(races)), races, strict=True):
        figures = [int(race[name].replace(",", "")) for name in COLOURS]
        bars = axes.bar(list(COLOURS), figures, color=[*COLOURS.values()])
        axes.bar_label(bars, fontsize=9)
        name = race["Race"].strip("`")
        axes.set(title=name, xlabel=UNITS.get(name, "output tokens/s"), xticks=[], yticks=[])
        axes.margins(y=0.12)
        axes.spines[["left", "top", "right"]].set_visible(False)
    labels = [name.replace("`", "") for name in COLOURS]
    figure.legend(bars, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(DOCS / "race.png", dpi=110)


if __name__ == "__main__":
    main()
