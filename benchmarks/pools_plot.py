"""Draws the README's plot of when two pools pay, from its table in docs/performance.md.

python -m benchmarks.pools_plot
"""

from matplotlib.figure import Figure

from benchmarks.race_plot import DOCS, first_table

SERIES = {"Two pools / colocated": ("Two pools", "#0b5cad"), "Best default": ("The better default fleet", "#6aaae4")}
WIDTH = 0.4


def main() -> None:
    rows = first_table((DOCS / "performance.md").read_text().partition("### When two pools pay")[2])
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, (column, (label, colour)) in enumerate(SERIES.items()):
        places = [place + (index - 0.5) * WIDTH for place in range(len(rows))]
        bars = axes.bar(places, [float(row[column].split()[0]) for row in rows], WIDTH, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="#777777", linewidth=1, zorder=0)
    axes.set_xticks(range(len(rows)), [row["Case"].replace(", ", "\n") for row in rows], fontsize=9)
    axes.set(title="Simulated H100s: requests a second in target, over the best colocated fleet's", yticks=[])
    axes.margins(x=0.01, y=0.12)
    axes.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False)
    figure.savefig(DOCS / "pools.png", dpi=110)


if __name__ == "__main__":
    main()
