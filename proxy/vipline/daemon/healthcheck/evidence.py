"""What conntrack has seen of the flows to an address."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from typing import Generic, TypeVar

from vipline.addresses import family_of, pack
from vipline.kernel.conntrack.entries import route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.runtime.budget import CpuBudget
from vipline.runtime.worker import Worker

T = TypeVar("T")


class Evidence(Generic[T]):
    """Each listing walks the kernel's whole table, so requests that come together share one.

    `keep` is given each entry that one of the addresses has answered, and returns what is wanted of it, or None.
    """

    def __init__(self, worker: Worker, keep: Callable[[bytes], T | None], budget: CpuBudget) -> None:
        self._worker, self._keep, self._budget, self._table = worker, keep, budget, FlowTable()
        self._requests: list[tuple[Collection[str], asyncio.Future[list[T]]]] = []
        self._requested = asyncio.Event()

    async def about(self, addresses: Collection[str]) -> list[T]:
        future: asyncio.Future[list[T]] = asyncio.get_running_loop().create_future()
        self._requests.append((addresses, future))
        self._requested.set()
        return await future

    async def run(self) -> None:
        try:
            while True:
                await self._requested.wait()
                self._requested.clear()
                requests, self._requests = self._requests, []
                found = await self._worker.call(self._list, {it for addresses, _ in requests for it in addresses})
                for addresses, future in requests:
                    if not future.done():
                        future.set_result([it for address in addresses for it in found[pack(address)]])
                await asyncio.sleep(self._budget.seconds_to_wait())
        finally:
            self._worker.submit(self._table.close)

    def _list(self, addresses: Iterable[str]) -> dict[bytes, list[T]]:
        found: dict[bytes, list[T]] = {pack(it): [] for it in addresses}
        try:
            with self._budget.spending():
                for family in set(map(family_of, addresses)):
                    for entry in self._table.answered(family, [it for it in addresses if family_of(it) == family]):
                        if (kept := found.get(route_of(entry)[2])) is not None and (item := self._keep(entry)):
                            kept.append(item)
        except OSError:
            self._table.close()  # Without conntrack there is no evidence, and the probes decide alone.
        return found
