"""Draws the README's chart from the tables that run.py printed: our speed beside the fastest peer of each workload.

python benchmarks/chart.py docs/internals/performance.md docs/pictures/speed.svg
"""

import re
import sys
from html import escape
from pathlib import Path

ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| [\d.]+ ms \| [\d.]+ ms \| ([\d.]+)x [^|]+\| \d+, \d+ \|$", re.MULTILINE)
LEFT, WIDTH, STEP, MOST = 330, 240, 22, 3.0


def chart(text):
    closest = {}
    for workload, peer, speed in ROW.findall(text):
        closest[workload] = min(closest.get(workload, (float("inf"), "")), (float(speed), peer))
    height, even = STEP * len(closest) + 60, LEFT + WIDTH / MOST
    parts = [f'<rect width="760" height="{height}" rx="8" fill="#fff"/>']
    parts.append(f'<text x="{LEFT}" y="22" font-weight="bold">Speed beside the fastest peer; the line is a tie</text>')
    for place, (workload, (speed, peer)) in enumerate(closest.items()):
        y, length = 52 + STEP * place, WIDTH * min(speed, MOST) / MOST
        colour = "#2563eb" if speed >= 1 else "#9ca3af"
        parts.append(f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(workload)}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y - 12}" width="{length:.0f}" height="15" fill="{colour}"/>')
        label = f"{speed:.2f}x {escape(peer)}{' (bar cut)' * (speed > MOST)}"
        parts.append(f'<text x="{max(LEFT + length, even) + 6:.0f}" y="{y}">{label}</text>')
    parts.append(f'<path d="M{even:.0f} 34V{height - 18}" stroke="#111827"/>')
    size = f'viewBox="0 0 760 {height}" width="760" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#111827">'
    return "\n".join([start, *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(chart(Path(sys.argv[1]).read_text(encoding="utf-8")), encoding="utf-8")
