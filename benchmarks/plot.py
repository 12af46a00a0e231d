"""Plot time and memory against the row count: python -m benchmarks.plot POINTS FILE"""

import json
import sys

from matplotlib.figure import Figure

if __name__ == "__main__":
    points = json.loads(sys.argv[1])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for column, axes, title in zip((2, 3), figure.subplots(1, 2), ("seconds", "peak MiB"), strict=True):
        for name in dict.fromkeys(point[0] for point in points):
            series = [point for point in points if point[0] == name]
            axes.loglog([point[1] for point in series], [point[column] for point in series], "o-", label=name)
        axes.set(xlabel="rows of 64 float64 features", ylabel=title)
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(sys.argv[2], dpi=90)
