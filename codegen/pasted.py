"""A spec that comes as a string, such as one that was typed or pasted in a notebook."""

import re
from pathlib import Path

from .emit_python import emit_module
from .parse import parse_entries
from .source import SpecError, load

NAME = "<spec>"


def _aligned(first: str, rest: list[str]) -> list[str]:
    """Without the indent of the code around the string, which a line beside its quotes lacks."""
    written = [line for line in rest if line.strip() and not line.lstrip().startswith("#")]
    margin = min((line[: -len(line.lstrip())] for line in written), key=len, default="")
    rest = [line.removeprefix(margin) if line.strip() else "" for line in rest]
    dash = re.match(r"\s*(- +)", first)
    if dash and any(re.match(r"[^\s#-]", line) for line in rest):  # the margin is that of its keys
        rest = [" " * len(dash[1]) + line for line in rest]
    return [first.lstrip(), *rest]


def module_source(text: str) -> str:
    """The generated module. An error quotes its line, as a string's lines are hard to count."""
    # Web pages indent with no-break spaces, and editors leave a byte-order mark at the start.
    plain = text.replace("\ufeff", "").replace("\xa0", " ")
    # As YAML breaks them. It would refuse a tab at a line's end, which nobody can see.
    broken = re.split(r"\r\n|[\r\n\x85\u2028\u2029]", plain)
    first, *rest = lines = [line.rstrip("\t ") for line in broken]
    data = "\n".join(_aligned(first, rest)).encode(errors="surrogatepass")
    try:
        return emit_module(parse_entries(load(data, Path(NAME))), NAME)
    except SpecError as error:
        number = int(str(error).split(":")[1])
        quoted = "".join(lines[number - 1 : number]).strip()[:100]
        raise SpecError(f"{error}\n    {quoted}".rstrip()) from None
