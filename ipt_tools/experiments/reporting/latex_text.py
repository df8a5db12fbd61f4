"""Escaping of any Unicode text, such as a custom method's title, so that pdflatex compiles it."""

import re
import unicodedata

from ipt_tools.formatting import escape_latex

# The Greek letters for which math mode has a command.
GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
# LaTeX defines these only in the font encoding T1, which is not its default.
T1_CHARACTERS = "«»ÐÞðþĄąĐđĘęĮįŊŋŲųǪǫ˛‚„‹›"  # noqa: RUF001
MAX_LATIN_1_CODE_POINT = 0xFF  # LaTeX defines every printable character up to here.

# pdflatex stops at a character that the preamble does not define. This macro prints the code point
# instead. It prints the character if that is defined, and always under XeTeX and LuaTeX.
UNICODE_MACRO = r"\iptchar"
UNICODE_MACRO_DEFINITION = (
    rf"\ProvideDocumentCommand{UNICODE_MACRO}{{mm}}"
    r"{\ifdefined\Umathcode#1\else\ifcsname u8:\detokenize{#1}\endcsname#1\else{[}U+#2]\fi\fi}"
)


def escape_text(text: str) -> str:
    """Escape `text` for pdflatex. The result may need `UNICODE_MACRO_DEFINITION` before it."""
    escaped = escape_latex(unicodedata.normalize("NFC", text))
    return re.sub(r"[^\x00-\x7f]", lambda match: escape_character(match[0]), escaped)


def escape_character(character: str) -> str:
    """The LaTeX that prints a non-ASCII `character`."""
    if character in GREEK_LETTERS:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        command = name.capitalize() if character.isupper() else name.lower()
        return rf"\ensuremath{{\{command}}}"
    if character in T1_CHARACTERS:
        return rf"{{\fontencoding{{T1}}\selectfont {character}}}"
    if ord(character) <= MAX_LATIN_1_CODE_POINT:
        return character
    return rf"{UNICODE_MACRO}{{{character}}}{{{ord(character):04X}}}"
