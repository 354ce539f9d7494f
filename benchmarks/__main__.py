"""The command line."""

import argparse
import functools
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

import framework
from benchmarks import (
    accuracy,
    decoding_ops,
    generate_batch,
    idle,
    key_weights,
    language_model,
    machine,
    precision,
    products,
    report,
    sweep,
    switch,
    tables,
    timing,
)
from benchmarks.best import roster

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# The suites that list their own rows.
_MODULES = {
    "decoding_ops": decoding_ops,
    "generate_batch": generate_batch,
    "key_weights": key_weights,
    "language_model": language_model,
    "precision": precision,
    "products": products,
    "switch": switch,
}
SUITES = (
    "table",
    "best",
    "serving",
    "tensors",
    "flex",
    "models",
    "sweep",
    "avx2",
    "accuracy",
    *_MODULES,
)
# Libraries read these as they load, so the suite runs in a process of its own.
_ONLY_AVX2 = {
    "FRAMEWORK_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_ENVIRONMENT = dict(os.environ)  # before Paddle sets OMP_NUM_THREADS to 1


def _rows(suite: str, options: argparse.Namespace) -> list[tuple[tables.Row, bool]]:
    if suite == "sweep":
        rows = list(sweep.draw(options.seed, options.cases))
    elif suite in _MODULES:
        rows = [(row, False) for row in _MODULES[suite].rows()]
    else:
        rows = [
            (row, False) for row in getattr(tables, options.device if suite == "table" else suite)()
        ]
    return [pair for pair in rows if re.search(options.only, f"{pair[0].work} | {pair[0].case}")]


def _measured(measure: Callable[[], idle.Result], options: argparse.Namespace) -> idle.Result:
    return measure() if options.busy or options.device == "cuda" else idle.undisturbed(measure)


def _summary(suite: str, results: report.Results) -> str:
    if suite != "best":
        return report.summary(results)
    versions = ", ".join(f"{peer} {version}" for peer, version in roster.installed().items())
    return (
        f"{report.summary(results)}\n{report.standing(results, roster.COMMON)}\n"
        f"Run on {machine.processor()}, with {versions}."
    )


def _run(suite: str, options: argparse.Namespace, limits: dict[str, float]) -> report.Results:
    results, threads = [], framework.get_num_threads()
    print(f"\n{suite}\n{report.HEADER}")
    for row, one_thread in tqdm(_rows(suite, options), desc=suite, leave=False, disable=None):
        for library in (framework, torch):
            library.set_num_threads(1 if one_thread else threads)
        race, rounds = row.case.race(), options.rounds or (2 if suite == "sweep" else 5)
        result = _measured(functools.partial(timing.run, race, rounds), options)
        results.append((row, result))
        tqdm.write(report.line(row, result, {} if one_thread else limits))
    framework.set_num_threads(threads)
    if results:
        print(_summary(suite, results))
    return results


def _write(
    suite: str, options: argparse.Namespace, results: report.Results, limits: dict[str, float]
) -> None:
    listed, lead = results, ""
    if suite == "sweep":
        listed, lead = [pair for pair in results if pair[1].ratio < 1], f"Seed {options.seed}. "
    body = report.table(listed, {} if suite == "sweep" else limits) if listed else ""
    report.replace_section(
        PAGE, f"{options.device} {suite}", f"{lead}{_summary(suite, results)}\n\n{body}"
    )
    if suite == "table":
        report.chart(results, PAGE.parent / f"images/{options.device}.png")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time the library beside its peers."
    )
    parser.add_argument("suites", nargs="*", default=["table"], help=f"any of {SUITES}, or all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--rounds", type=int, help="turns for each contender")
    parser.add_argument("--cases", type=int, default=300, help="in the sweep")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    parser.add_argument("--busy", action="store_true", help="do not wait for an idle machine")
    options = parser.parse_args()
    suites = SUITES if options.suites == ["all"] else options.suites
    if not set(suites) <= set(SUITES if options.device == "cpu" else ["table"]):
        parser.error(f"the suites are {SUITES} on the CPU, and table on a GPU")
    if options.write and options.only:
        parser.error("--write needs whole suites; drop --only")
    if options.write and options.busy:
        parser.error("--write needs an idle machine; drop --busy")
    if "best" in suites and roster.installed().keys() <= set(roster.COMMON):
        if options.suites != ["all"]:
            parser.error(f"the suite best finds no peer in {roster.FOLDER}; run `make peers`")
        print("Leaving out the suite best: `make peers` installs what it needs.")
        suites = [suite for suite in suites if suite != "best"]
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    warnings.simplefilter("ignore")  # the peers announce beta features and missing kernels
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for their deterministic mode

    about = f"Hardware and versions: {machine.description(options.device)}."
    if options.device == "cpu":
        limits = _measured(machine.cpu_limits, options)
        peaks = ", ".join(
            f"{limits[name] / 1e9:.0f} in {name}" for name in ("float32", "bfloat16", "float64")
        )
        about += (
            f"\nMeasured peak GFLOP/s: {peaks}. Memory reads: {limits['memory'] / 1e9:.0f} GB/s."
        )
        if "table" in suites and not options.only:
            about += "\nImport and first call: {:.1f} s the first time ever, then {:.2f} s.".format(
                *machine.start_up()
            )
            steps = (f"{name} {time * 1e6:.1f} us" for name, time in machine.new_lengths().items())
            about += f"\nA decode step of 9/3 heads over about 512 keys: {', '.join(steps)}."
    else:
        limits = machine.cuda_limits()
        about += f"\nCopy bandwidth: {limits['memory'] / 1e9:.0f} GB/s."
    print(about)
    for suite in suites:
        if suite == "avx2" and not _ONLY_AVX2.items() <= os.environ.items():
            flags = ["--only", options.only, "--rounds", str(options.rounds or 0)]
            command = [
                sys.executable,
                "-m",
                "benchmarks",
                suite,
                *flags,
                *["--write"] * options.write,
                *["--busy"] * options.busy,
            ]
            subprocess.run(command, env=_ENVIRONMENT | _ONLY_AVX2, check=True)
            continue
        if suite == "accuracy":
            print(text := accuracy.measured())
            if options.write:
                report.replace_section(PAGE, "cpu accuracy", text)
            continue
        results = _run(suite, options, limits)
        if options.write:
            _write(suite, options, results, limits)
    if options.write and "table" in suites:
        report.replace_section(PAGE, f"{options.device} machine", about)


if __name__ == "__main__":
    try:
        main()
    except idle.BusyError as error:
        sys.exit(f"The machine is too busy to time on: {error}. --busy runs anyway.")
