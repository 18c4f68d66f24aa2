"""The manual's names, links and listings are true. test_examples.py runs its code."""

import ast
import contextlib
import functools
import inspect
import io
import pkgutil
import re
from pathlib import Path

import pytest

import tracegrad as tg

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *MANUAL]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What the pages call the package and its modules.
ALIASES = {"tg": "", "tracegrad": "", "nn": ".nn", "dist": ".distributed", "S": ".sparse"}
NAME = re.compile(rf"(?<![\w./-])(?:{'|'.join(ALIASES)})(?:\.\w+)+")
NOT_NAMES = {"nn.md"} | {f"tracegrad.{key}" for key in ("toml", "kind", "version", "contents", "tensors", "sha256")}


def prose(page):
    return BLOCK.sub("", page.read_text())


def find(name):
    alias, dot, rest = name.partition(".")
    if alias == "tracegrad":  # it may be an internal module
        return pkgutil.resolve_name(name)
    return functools.reduce(getattr, (ALIASES[alias] + dot + rest).split(".")[1:], tg)


def exists(name):
    with contextlib.suppress(AttributeError):
        find(name)
        return True
    return name in NOT_NAMES


def unknown_keywords(code):
    """Those that `code`, if it is Python, passes to a function of ours which does not take them."""
    with contextlib.suppress(SyntaxError):
        for call in ast.walk(ast.parse(code)):
            if isinstance(call, ast.Call) and NAME.fullmatch(name := ast.unparse(call.func)) and exists(name):
                parameters = inspect.signature(find(name)).parameters
                if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                    yield from (f"{name}({key.arg}=)" for key in call.keywords if key.arg not in (None, *parameters))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor and anchor not in anchors(target))


def test_every_name_exists():
    assert not [(page.name, name) for page in PAGES for name in NAME.findall(page.read_text()) if not exists(name)]


def test_every_keyword_exists():
    spans = [(page.name, span) for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page))]
    assert not [(page, keyword) for page, span in spans for keyword in unknown_keywords(span)]


def test_every_file_that_is_named_exists():
    named = [(page.name, path) for page in PAGES for path in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", prose(page))]
    folders = [ROOT, ROOT / "tracegrad", ROOT / "tests/gpu"]
    assert not [(page, path) for page, path in named if not any((folder / path).exists() for folder in folders)]


def test_every_link_leads_somewhere():
    assert not [(page.name, link) for page in PAGES for link in links(page) if is_broken(link, page)]


def test_the_index_has_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "docs/README.md")}
    assert {page.name for page in MANUAL} - listed == {"README.md"}


def test_those_checks_can_fail():
    assert not exists("tg.nn.no_such_layer")
    assert list(unknown_keywords("tg.scan(f, init, backwards=True)")) == ["tg.scan(backwards=)"]
    assert is_broken("no-such-page.md", MANUAL[0]) and is_broken("jit.md#no-such-heading", MANUAL[0])


def normalized(listing, language):
    """Without the names of registers and labels. Of what LLVM writes, which varies by version, only the operations."""
    lines = [" ".join(line.split()) for line in listing.splitlines() if line.strip()]
    if language in ("asm", "ptx"):
        return [re.sub(r"\.[bf]\d+$", "", line.split()[0]) for line in lines if not line.endswith(":")]
    return [re.sub(r"%[bv]\d+", "%", line) for line in lines]


@pytest.mark.parametrize("name", ["getting-started.md", "architecture.md"])
def test_a_listing_is_what_the_code_before_it_prints(name):
    scope, printed, compared = {}, None, 0
    for language, text in BLOCK.findall((ROOT / "docs" / name).read_text()):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(text, "model.py", "exec"), scope)
        elif printed:
            shown, real = normalized(text, language), normalized(printed.getvalue(), language)
            if language in ("asm", "ptx"):
                assert set(shown) - set(real) <= {"..."}
            else:
                pattern = "".join("(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown)
                assert re.fullmatch(pattern, "".join(line + "\n" for line in real)), printed.getvalue()
            compared += 1
    assert compared >= 2
