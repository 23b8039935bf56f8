"""Classic BPF socket filters. The constants are those of linux/filter.h."""

import ctypes
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

BPF_LD_W_ABS = 0x20
BPF_LD_H_ABS = 0x28
BPF_LD_B_ABS = 0x30
BPF_LD_H_IND = 0x48
BPF_LD_B_IND = 0x50
BPF_LD_IMM = 0x00
BPF_LDX_IMM = 0x01
BPF_LDX_B_MSH = 0xB1
BPF_TAX = 0x07
BPF_AND_K = 0x54
BPF_JEQ_K = 0x15
BPF_JSET_K = 0x45
_BPF_RET_K = 0x06

# Loading from these offsets reads the packet's metadata.
_SKF_AD_OFF = 0xFFFFF000
SKF_AD_PROTOCOL = _SKF_AD_OFF
SKF_AD_PKTTYPE = _SKF_AD_OFF + 4
# The offset of the netlink attribute of type X, searching from offset A. It is 0 if there is none.
SKF_AD_NLATTR = _SKF_AD_OFF + 12

_SO_ATTACH_FILTER = 26


class Instruction(NamedTuple):
    code: int
    k: int = 0
    # Jump targets: a label, "accept" or "drop". The default is the next instruction.
    if_true: str = ""
    if_false: str = ""


def attach_filter(sock: socket.socket, program: Sequence[Instruction | str], snap_length: int = 0xFFFFFFFF) -> None:
    """A string in `program` labels the next instruction. A packet that runs off the end is dropped."""
    labels = {}
    instructions: list[Instruction] = []
    for item in (*program, "drop", Instruction(_BPF_RET_K, 0), "accept", Instruction(_BPF_RET_K, snap_length)):
        if isinstance(item, str):
            labels[item] = len(instructions)
        else:
            instructions.append(item)
    packed = b""
    for index, instruction in enumerate(instructions):
        jumps = (labels[label] - index - 1 if label else 0 for label in (instruction.if_true, instruction.if_false))
        packed += struct.pack("=HBBI", instruction.code, *jumps, instruction.k)
    buffer = ctypes.create_string_buffer(packed)
    sock.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(instructions), ctypes.addressof(buffer))
    )
