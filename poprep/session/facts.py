"""What every rank must agree on before it runs a Program, in the order in which a difference is best explained."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields

from ipusim.listing import listing
from ipusim.ops.transfer import HostLoad, HostStore, RemoteLoad, RemoteStore
from ipusim.program import Program


def program_facts(program: Program, options: Mapping[str, object]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each subject's value, and the user's source lines. A cause, such as an option, precedes its effects."""
    rows = [
        ("the replication factor", str(program.replicas), ""),
        *((f"the option {name}", str(value), "") for name, value in options.items()),
        *_declarations(program),
        *(
            (f"line {number} of the program", line.strip(), instruction.site.source if instruction else "")
            for number, (line, instruction) in enumerate(listing(program))
        ),
    ]
    return {subject: value for subject, value, _ in rows}, {subject: source for subject, _, source in rows}


def _declarations(program: Program) -> Iterator[tuple[str, str, str]]:
    first_uses = _first_uses(program)
    tables = {"variable": program.variables, "stream": program.streams, "remote buffer": program.buffers}
    for kind, table in tables.items():
        for key, item in table.items():  # type: ignore[attr-defined]
            source = first_uses.get((kind, key), "")
            yield f"{kind} {key!r}", str(item.type), source
            for field in fields(item):
                if field.name not in ("name", "id", "type"):
                    yield f"the {field.name} of {kind} {key!r}", str(getattr(item, field.name)), source


def _first_uses(program: Program) -> dict[tuple[str, object], str]:
    """Declarations keep no source line, so they borrow that of the first op that uses them."""
    sources: dict[tuple[str, object], str] = {}
    for entry in program.entries.values():
        for instruction in entry.region.walk():
            used: list[tuple[str, object]] = [("variable", slot.name) for slot in instruction.inputs]
            if isinstance(op := instruction.op, HostLoad | HostStore):
                used.append(("stream", op.stream))
            elif isinstance(op, RemoteLoad | RemoteStore):
                used.append(("remote buffer", op.buffer))
            for key in used:
                sources.setdefault(key, instruction.site.source)
    return sources
