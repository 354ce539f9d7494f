"""The CPU table at several thread counts, beside PyTorch: `python -m benchmarks.threads 1 4 16`."""

import argparse
import re
import warnings
from dataclasses import replace

import torch

import framework
from benchmarks import machine, report, tables, timing
from benchmarks.dense import Dense


def _cells(row: tables.Row, counts: list[int], rounds: int) -> list[str]:
    case = replace(row.case, against="PyTorch") if isinstance(row.case, Dense) else row.case
    race, cells = case.race(), []
    for count in counts:
        for library in (framework, torch):
            library.set_num_threads(count)
        result = timing.run(race, rounds)
        cells.append(f"{report.duration(result.seconds)}, {result.ratio:.2f}x")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("counts", nargs="+", type=int, help="numbers of threads")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # PyTorch announces beta features
    print(f"Hardware and versions: {machine.description('cpu')}.\n")
    print("| Work | Shape |", *(f"Threads: {count} |" for count in options.counts))
    print("|---|---|" + "--:|" * len(options.counts))
    for row in tables.cpu():
        if re.search(options.only, f"{row.work} | {row.case}"):
            cells = _cells(row, options.counts, options.rounds)
            print(f"| {row.work} | {row.case} |", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
