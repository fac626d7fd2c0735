"""Damage that a header may come to, and what a C compiler makes of the result."""

import re
import subprocess

_COMMENT = re.compile(rb"/\*.*?\*/|//[^\n]*", flags=re.S)
_TOKEN = re.compile(rb"\w+|[^\w\s]")
STRAYS = [b"\0", b"\xff", b"\x1a", b"\\", b'"', b"'", b"$", b"@", b"_", b"0", b"-", b"x", b" ", b"\n", b"\r", b"\f"]
STRAYS += [bytes([character]) for character in b"*,;#(){}[]=<."]
UNBALANCED = [b"/*", b"*/", b"//", b"#if 0", b"#if 1", b"#ifdef X", b"#else", b"#elif 0", b"#endif"]


def tokens(text):
    """The spans of the tokens. Most of a header is comment, where damage would show little."""
    code = _COMMENT.sub(lambda comment: b" " * len(comment[0]), text)
    return [token.span() for token in _TOKEN.finditer(code)]


def damage(text, rng):
    """The damaged text, None for a missing file, and what was done."""
    spans = tokens(text)
    if not spans:
        return text, "nothing"
    directives = [span for span in spans if text[span[0]] == ord("#")]
    index = rng.randrange(len(spans))
    if directives and rng.random() > 0.75:
        index = min(spans.index(rng.choice(directives)) + rng.randrange(4), len(spans) - 1)
    first, second = spans[index], spans[min(index + rng.choice([1, 1, 2, 5, 30]), len(spans) - 1)]
    unit = rng.choice(["token", "line"])
    if unit == "line":
        first, second = [
            (text.rfind(b"\n", 0, s) + 1, text.find(b"\n", e) + 1 or len(text)) for s, e in (first, second)
        ]
    (start, end), (later, last) = first, second if second[0] >= first[1] else (first[1], first[1])
    head, piece, tail, cut = text[:start], text[start:end], text[end:], rng.randrange(start, end + 1)
    stray, opener = rng.choice(STRAYS), rng.choice(UNBALANCED)
    choices = [
        *[(f"{unit} deleted", head + tail)] * 4,
        *[(f"{unit} doubled", head + piece + b" " + piece + tail)] * 2,
        *[(f"{unit}s swapped", head + text[later:last] + text[end:later] + piece + text[last:])] * 3,
        *[(f"{stray} inserted", text[:cut] + stray + text[cut:])] * 3,
        *[(f"{stray} written", text[:cut] + stray + text[cut + 1 :])] * 2,
        *[(f"{opener} inserted", head + b"\n" + opener + b"\n" + piece + tail)] * 2,
        (f"{unit}s deleted", head + text[last:]),
        (f"{unit}s zeroed", head + bytes(last - start) + text[last:]),
        ("truncated", text[:cut]),
        rng.choice([("emptied", b""), ("missing", None)]),
    ]
    what, damaged = rng.choice(choices)
    return damaged, f"{what} at line {head.count(bytes([10])) + 1}, byte {cut}"


def compiled(folder, shim, *options, source=""):
    """What the C compiler says of cudnn.h followed by `source`: an opinion that owes nothing to the generator."""
    command = [
        "cc",
        "-std=c11",
        "-nostdinc",
        f"-I{shim}",
        f"-I{folder}",
        "-DCUDNN_WARN_DEPRECATED",
        "-w",
        *options,
        "-xc",
        "-",
    ]
    source = f'#include "cudnn.h"\n{source}'
    return subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
