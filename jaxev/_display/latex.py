"""Plain text as LaTeX."""

import re
from collections.abc import Sequence

_GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        [
            "alpha",
            "beta",
            "gamma",
            "delta",
            "epsilon",
            "zeta",
            "eta",
            "theta",
            "iota",
            "kappa",
            "lambda",
            "mu",
            "nu",
            "xi",
            "pi",
            "rho",
            "sigma",
            "tau",
            "upsilon",
            "phi",
            "chi",
            "psi",
            "omega",
            "Gamma",
            "Delta",
            "Theta",
            "Lambda",
            "Xi",
            "Pi",
            "Sigma",
            "Phi",
            "Psi",
            "Omega",
        ],
        strict=True,
    )
)
_SYMBOLS = {letter: f"\\{name}" for letter, name in _GREEK.items()} | {"±": r"\pm", "²": "{}^2", "\\": r"\backslash"}
_RESERVED = {character: f"\\{character}" for character in "#$%&_{}"}
_TEXT = str.maketrans(
    _RESERVED
    | {character: f"${symbol}$" for character, symbol in _SYMBOLS.items()}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"{{{character}}}" for character in "[*"}  # which would be arguments of the \\ before them
    | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)
_MATH = str.maketrans(
    _RESERVED
    | {character: f"{{{symbol}}}" for character, symbol in _SYMBOLS.items()}
    | {" ": r"\ ", "~": r"{\sim}", "^": r"{\wedge}", "&": "+"}  # Matplotlib's mathematics has no ampersand
)
_HEADINGS = {"D_KL": r"$D_\mathrm{KL}$", "d_G": r"$d_\mathrm{G}$", "Δχ²": r"$\Delta\chi^2$"} | {
    f"log {letter}": rf"$\ln {letter}$" for letter in "BRSZ"
}


def text(plain: str) -> str:
    return _one_line(plain).translate(_TEXT)


def upright(plain: str) -> str:
    """For a label that is always set as mathematics."""
    return rf"\mathrm{{{_one_line(plain).translate(_MATH)}}}"


def tabular(
    columns: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str], comments: Sequence[str], names: int
) -> str:
    """A booktabs table. The first `names` columns hold names, and the others figures."""

    def line(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    return "\n".join(
        [
            *(f"% {_one_line(comment)}" for comment in comments),
            rf"\begin{{tabular}}{{{'l' * names}{'r' * (len(columns) - names)}}}",
            r"\toprule",
            line(*(_HEADINGS.get(column) or text(column) for column in columns)),
            r"\midrule",
            *(line(*map(text, row[:names]), *map(_figure, row[names:])) for row in rows),
            r"\bottomrule",
            *(line(rf"\multicolumn{{{len(columns)}}}{{p{{0.8\linewidth}}}}{{\footnotesize {text(n)}}}") for n in notes),
            r"\end{tabular}",
        ]
    )


def _figure(cell: str) -> str:
    if cell.strip(" *") == "-":
        return "--"
    cell = re.sub(r"(?<=\d)e(-?\d+)", r" \\times 10^{\1}", cell.strip())
    cell = re.sub(r"(?<=\d)([kM])$", r"\\,\\mathrm{\1}", cell)
    for plain, markup in {"~": r"{\sim}", "±": r"\pm", "inf": r"\infty", ":": "{:}", "*": r"\rlap{$^*$}"}.items():
        cell = cell.replace(plain, markup)
    return "$" + re.sub(r"(?<=\d),(?=\d)", "{,}", cell) + "$"


def _one_line(plain: str) -> str:
    return " ".join(plain.split())
