"""The operations that both variants of iptables, nft and legacy, provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Set
from typing import ClassVar, NamedTuple

from vipline.addresses import Family
from vipline.backend import WriteFailed
from vipline_backends.iptables.plan import FamilyPlan
from vipline_backends.iptables.syntax import ChainId, Chains

Selector = Callable[[ChainId], bool]


class FamilySnapshot(NamedTuple):
    """Some chains of one family, as the kernel has them."""

    # A built-in chain is here only if it jumps to a selected chain, and then with just those rules.
    chains: Chains
    # The chains that another program's chain jumps to. They can be flushed, but not deleted.
    pinned: Set[ChainId] = frozenset()


class RulesRefused(WriteFailed):
    def __init__(self, message: str, rules: Collection[str]) -> None:
        super().__init__(message)
        self.rules = rules


class Variant(ABC):
    """One variant's tables, in both families. No method creates a table unless it has a rule to put there."""

    variant: ClassVar[str]

    @abstractmethod
    def check(self) -> None:
        """Raise `Unavailable` if this host lacks the variant."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def chains(self, family: Family) -> Collection[ChainId]:
        """The chains of the nat, filter and mangle tables. It is quick, since it decodes no rule."""

    @abstractmethod
    def read(self, family: Family, is_selected: Selector) -> FamilySnapshot: ...

    @abstractmethod
    def packets(self, family: Family, names: Collection[str]) -> dict[str, int]:
        """The count of the first rule in each of these chains of the nat table. A missing chain is left out."""

    @abstractmethod
    def write(self, plan: FamilyPlan) -> None:
        """Apply the plan. Each chain changes atomically, and is complete before any rule jumps to it."""

    @abstractmethod
    def unhook(self, family: Family, is_selected: Selector) -> None:
        """Delete the built-in chains' jumps to the selected chains, in one write."""

    @abstractmethod
    def delete(self, family: Family, is_selected: Selector, *, with_hooks: bool = False) -> None:
        """Delete chains that have been unhooked, or empty those that are pinned.

        `with_hooks` also deletes the built-in chains and tables that were made for them, if nothing else is there.
        """

    @abstractmethod
    def watch(self) -> None:
        """Start watching for other programs' changes to our chains."""

    @abstractmethod
    def drifted(self) -> bool:
        """Whether another program may have changed our chains since the last call of `watch`."""
