"""The C header of a shared library, and users' text as C."""

import string
from pathlib import Path

from ...ir.types import show
from ..module.contents import Contents, Port
from ..module.routes import needs, served

_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;-+=<>()[]").encode())

FIRST_WORDS = "/* Written by gradkiln"


def _escaped(text: str) -> str:
    """Safe in a string and in a comment: no quote, slash, star, trigraph or line break is left."""
    return "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in text.encode(errors="surrogatepass"))


def literal(text: str) -> str:
    return f'"{_escaped(text)}"'


def _template(file: str) -> string.Template:
    return string.Template(Path(__file__).with_name(file).read_text("ascii"))


def header(contents: Contents, name: str, most_threads: int) -> str:
    def ports(kind: str, found: tuple[Port, ...]) -> list[str]:
        return [
            f"{kind}[{n}]  {literal(port.name or '')}  {port.dtype}{_escaped(show(port.shape))}"
            for n, port in enumerate(found)
        ]

    lines = [
        f"sizes[{n}]  {literal(size)}  {values}" for n, (size, values) in enumerate(served(contents).items())
    ]
    lines += ports("inputs", contents.inputs) + ports("outputs", contents.outputs)
    lines += (f"condition  {_escaped(need)}" for need in needs(contents))
    names = {"name": name, "NAME": name.upper()}
    if contents.generation:
        calls = _template("generate.h.in").substitute(contents.generation.layout._asdict() | names)
    else:
        calls = _template("run.h.in").substitute(names)
    return _template("header.h.in").substitute(
        names,
        calls=calls,
        first_words=FIRST_WORDS,
        target=contents.target,
        listing="\n".join(f" *   {line}" for line in lines),
        sizes=len(contents.variants[0].sizes),
        inputs=len(contents.inputs),
        outputs=len(contents.outputs),
        most_threads=most_threads,
    )
