"""Chains and sets, written the way nft lists them, so that a listing can be compared as text."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from vipline.addresses import Family

# Kept as the table's comment. A table with another one is replaced whole.
LAYOUT = "vipline layout 1"
NFT_FAMILIES: dict[Family, str] = {4: "ip", 6: "ip6"}


class Table(NamedTuple):
    family: Family
    name: str

    def __str__(self) -> str:
        return f"{NFT_FAMILIES[self.family]} {self.name}"

    def declaration(self) -> str:
        return f'table {self} {{ comment "{LAYOUT}"; }}'


class Chain(Struct, frozen=True):
    name: str
    rules: tuple[str, ...]
    hook: str = ""

    def declaration(self, table: Table) -> str:
        return f"chain {table} {self.name}" + (f" {{ {self.hook} }}" if self.hook else "")

    def rule(self, table: Table, place: int) -> str:
        return f"rule {table} {self.name} {self.rules[place]}"


class Set(Struct, frozen=True):
    """A set or a map."""

    name: str
    properties: tuple[str, ...]
    # For a constant set, which the kernel lets nobody change while a rule uses it.
    constants: str = ""

    @property
    def keyword(self) -> str:
        return "map" if self.properties and " : " in self.properties[0] else "set"

    @property
    def holds_our_elements(self) -> bool:
        """Others are constant, or are filled by packets."""
        return not any(line.startswith("flags ") for line in self.properties)

    def declaration(self, table: Table) -> str:
        lines = (*self.properties, f"elements = {{ {self.constants} }}") if self.constants else self.properties
        return f"{self.keyword} {table} {self.name} {{ {'; '.join(lines)}; }}"


def base_chain(name: str, kind: str, hook: str, priority: int, *rules: str) -> Chain:
    return Chain(name, rules, f"type {kind} hook {hook} priority {priority}; policy accept;")


class Objects(NamedTuple):
    chains: dict[str, Chain]
    sets: dict[str, Set]


def parse_listing(text: str, family: Family) -> Objects | None:
    """None for a table that we cannot mend in place: of another layout, dormant, or with unknown objects."""
    objects, properties = Objects({}, {}), []
    # Where nft lists a rule otherwise than it has to be written.
    text = text.replace("dnat to ", f"dnat {NFT_FAMILIES[family]} to ")
    text = text.replace("mark != 0x00000000/1 ", "mark & 0x80000000 != 0x00000000 ")
    for head, body in _blocks(text):
        keyword, _, name = head.removesuffix(" {").partition(" ")
        if not head.endswith("{"):
            properties.append(head)
        elif keyword == "chain":
            hook = body.pop(0) if body and body[0].startswith("type ") else ""
            objects.chains[name] = Chain(name, tuple(body), hook)
        elif keyword in ("set", "map"):
            objects.sets[name] = Set(name, tuple(line.partition("#")[0].rstrip() for line in body))
        else:
            return None
    return objects if properties == [f'comment "{LAYOUT}"'] else None


def _blocks(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each line that is indented once, with those that are indented under it."""
    head, body = "", list[str]()
    for line in (*text.split("\n"), "\t"):
        if line.startswith("\t\t"):
            body.append(line.strip())
        elif line.startswith("\t"):
            if head not in ("", "}"):
                yield head, body
            head, body = line.strip(), []
