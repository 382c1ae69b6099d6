"""Write the table of timings in docs/benchmarks.md, from the latest timing that each benchmark has recorded."""

from __future__ import annotations

import json
import re
from pathlib import Path

from common import TIMINGS_PATH, format_duration

PAGE_PATH = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SCRIPT_ORDER = ("speed.py", "timings.py", "categories.py", "cpp.py", "writing.py")
TABLE_HEADER = (
    "| What | Through | flowmorph | Against | Its time | Ratio | Cores | Command |\n|---|---|--:|---|--:|--:|--:|---|\n"
)
TABLE_PATTERN = re.compile(r"^\| What \| Through (?:.*\n)(?:\|.*\n)*", re.MULTILINE)


def format_row(record: dict, *, label_avx2: bool) -> str:
    """Format a record of `common.record_timing` as a Markdown table row."""
    task = record["what"]
    if label_avx2 and record["vectors"] == "AVX2":
        task += ", with AVX2 only"
    baseline_cells = ["", "", ""]
    if record["theirs"]:
        baseline_cells = [record["peer"], format_duration(record["theirs"]), f"{record['theirs'] / record['ours']:.3g}"]
    cells = [task, record["through"], format_duration(record["ours"]), *baseline_cells, str(record["cores"])]
    return f"| {' | '.join(cells)} | `{record['command']}` |\n"


def main() -> None:
    latest_records = {}
    for record in map(json.loads, TIMINGS_PATH.read_text().splitlines()):
        latest_records[record["what"], record["through"], record["peer"], record["vectors"]] = record
    records = sorted(latest_records.values(), key=lambda record: SCRIPT_ORDER.index(record["command"].split()[0]))
    has_several_instruction_sets = len({record["vectors"] for record in records}) > 1
    table = TABLE_HEADER + "".join(format_row(record, label_avx2=has_several_instruction_sets) for record in records)
    PAGE_PATH.write_text(TABLE_PATTERN.sub(lambda _: table, PAGE_PATH.read_text()))
    print(table)


if __name__ == "__main__":
    main()
