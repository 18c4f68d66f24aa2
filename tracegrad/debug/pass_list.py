"""`passes`: the compiler's passes and rules, as a table."""

from __future__ import annotations

from typing import Any, NamedTuple


class Pass(NamedTuple):
    name: str
    status: str  # "on", "off" or "required"
    summary: str
    part_of: str | None = None


class PassList(list[Pass]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        names = [("  " if each.part_of else "") + each.name for each in self]
        width = max(map(len, names), default=0)
        rows = zip(names, self, strict=True)
        return "\n".join(f"{name:{width}}  {each.status:8}  {each.summary}" for name, each in rows)

    def _repr_html_(self) -> str:
        from tracegrad.display.style import card, table

        rows = [("  " * bool(each.part_of) + each.name, each.status, each.summary) for each in self]
        return card("passes", "in the order that they run", table(rows))


def passes(jitted: Any = None) -> PassList:
    """Every pass, with its status under the present settings, or for one jitted function. Parts follow their pass."""
    from tracegrad.runtime.catalogue import built_in
    from tracegrad.transforms.jit import Jitted, settings

    function = getattr(jitted, "func", jitted)  # of a method
    if jitted is not None and not isinstance(function, Jitted):
        raise TypeError(f"passes takes nothing, or a function that tg.jit has wrapped, not {jitted!r}")
    chosen = function._jit_cache.passes() if jitted else settings.Passes.chosen()
    stabilizes = chosen.stabilizes and (not jitted or function._jit_cache.options.stabilize)
    excluded = {*chosen.options.exclude, *["stabilize"] * (not stabilizes)}
    included = {*chosen.options.include, *["fastmath"] * chosen.options.fastmath}
    rules = settings.rules.values()
    listed = PassList(Pass(rule.name, "on" if rule in chosen.rules else "off", rule.summary) for rule in rules)
    for name, status, summary, part_of, target in built_in().values():
        if name in excluded:
            status = "off"
        elif status == "off" and (name in included or (part_of == "fastmath" and part_of in included)):
            status = "on"
        listed.append(Pass(name, status, f"{summary} ({target.upper()})" if target else summary, part_of))
    return listed
