"""32-bit numbers for names, where the kernel takes no text."""

from collections import Counter
from zlib import crc32


class Ids:
    """Numbers for names. A number is the name's hash, so it survives a restart unless two names collide."""

    def __init__(self, fixed_bits: int, free_bits: int) -> None:
        self._fixed_bits = fixed_bits
        self._free_bits = free_bits
        self.numbers: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self._uses: Counter[str] = Counter()

    def acquire(self, name: str) -> None:
        self._uses[name] += 1
        attempt = 0
        while name not in self.numbers:
            number = self._fixed_bits | crc32(name.encode(errors="backslashreplace"), attempt) & self._free_bits
            if self.names.setdefault(number, name) == name:
                self.numbers[name] = number
            attempt += 1

    def release(self, name: str) -> None:
        self._uses[name] -= 1
        if not self._uses[name]:
            del self._uses[name], self.names[self.numbers.pop(name)]
