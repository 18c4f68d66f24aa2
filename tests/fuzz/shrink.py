"""Makes a failing program smaller, by edits to its syntax tree that keep it failing."""

import ast
import copy
import re

import numpy as np

from tests.fuzz.program import Program


def shrink(source, fails):
    """`fails` takes the source of a program that NumPy can run."""
    tree, tried = ast.parse(source), set()
    while _runs(source):
        before = source
        for edits in (_fewer_results, _fresh_arguments, _simpler_statements, _smaller_numbers):
            position = 0
            while position < len(options := list(edits(tree))):
                edited = _pruned(options[position]())
                text = ast.unparse(edited) + "\n"
                is_new, _ = text not in tried and _cost(text) < _cost(source), tried.add(text)
                if is_new and _runs(text) and fails(text):
                    tree, source = ast.parse(text), text
                else:
                    position += 1
        if source == before:
            break
    return source


def _cost(source):
    body, _, arguments = source.partition("\narguments = ")
    return len(re.findall(r"[^\s(),\[\]]+", body)), sum(map(int, re.findall(r"\b\d+\b", body + arguments)))


def _runs(source):
    try:
        return bool(Program(source).in_numpy())
    except Exception:
        return False


def _parts(tree):
    """The function, and the list of its arguments."""
    function = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    return function, next(node for node in tree.body if isinstance(node, ast.Assign)).value.elts


def _replacing(tree, old, new):
    return lambda: copy.deepcopy(tree, {id(old): copy.deepcopy(new)})


def _names(node, context=ast.Load):
    return [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


def _fewer_results(tree):
    """One value alone, the earliest first; or all the results but one."""
    function, _ = _parts(tree)
    results = function.body[-1].value
    for statement in function.body:
        for name in _names(statement, ast.Store) if isinstance(statement, ast.Assign) else ():
            if name.startswith("v"):
                yield _replacing(tree, results, ast.List([ast.Name(name, ast.Load())], ast.Load()))
    for left_out in results.elts:
        yield _replacing(tree, results, ast.List([x for x in results.elts if x is not left_out], ast.Load()))


def _fresh_arguments(tree):
    """An argument in place of a value, the latest first."""

    def edit(position, name):
        edited = copy.deepcopy(tree)
        function, arguments = _parts(edited)
        function.body[-1].value, results = ast.parse(f"[{name}]").body[0].value, function.body[-1].value
        (x,) = Program(ast.unparse(edited)).in_numpy()
        function.body[-1].value = results
        del function.body[position]
        function.args.args.append(ast.arg(name))
        contents = "whole" if np.array_equal(x, np.round(x.astype(complex))) else "normal"
        arguments.append(ast.parse(f"array{str(x.dtype), x.shape, contents, position}").body[0].value)
        return edited

    for position, statement in reversed(list(enumerate(_parts(tree)[0].body))):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)] | [ast.List(elts=[ast.Name(id=name)])]) if name[0] == "v":
                yield lambda position=position, name=name: edit(position, name)


def _simpler_statements(tree):
    """No write; or in place of an expression, one of its parts."""
    for node in ast.walk(_parts(tree)[0]):
        if isinstance(node, ast.AugAssign | ast.Expr) or (isinstance(node, ast.Assign) and _is_write(node)):
            yield _replacing(tree, node, ast.Pass())
        elif isinstance(node, ast.BinOp | ast.Call | ast.Subscript | ast.UnaryOp):
            for name in dict.fromkeys(_names(node)):
                if re.fullmatch(r"[avcx]\d+", name):
                    yield _replacing(tree, node, ast.Name(name, ast.Load()))


def _is_write(statement):
    return isinstance(statement.targets[0], ast.Subscript)


def _smaller_numbers(tree):
    """Wherever a number appears, since the lengths of axes must go on matching."""
    source = ast.unparse(tree)
    shapes = " ".join(re.findall(r"array\('\w+', \((.*?)\)", source))
    for number in sorted({*map(int, re.findall(r"\d+", shapes))}, reverse=True):
        for smaller in sorted({1, 2, number // 8, number // 2} - {0, number}):
            yield lambda a=number, b=smaller: ast.parse(re.sub(rf"(?<![\w.]){a}(?![\w.])", str(b), source))


def _pruned(tree):
    """Without the statements and arguments that nothing reads."""
    function, arguments = _parts(tree)

    def is_dead(statement, read):
        if isinstance(statement, ast.FunctionDef):
            return statement.name not in read
        if isinstance(statement, ast.Assign) and not _is_write(statement):
            return read.isdisjoint(_names(statement.targets[0], ast.Store))
        return isinstance(statement, ast.Pass)

    size = None
    while size != (size := sum(1 for _ in ast.walk(function))):
        read = set(_names(function))
        for node in ast.walk(function):
            if isinstance(node, ast.FunctionDef):
                node.body = [statement for statement in node.body if not is_dead(statement, read)]
    kept = [pair for pair in zip(function.args.args, arguments, strict=True) if pair[0].arg in read]
    function.args.args[:], arguments[:] = [name for name, _ in kept], [recipe for _, recipe in kept]
    return tree
