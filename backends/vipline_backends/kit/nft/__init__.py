"""One nftables table for each family: a few chains, and every frontend as elements of sets.

The nftables, IPVS and userspace backends differ only in what a chain does once it has chosen a pool.

The first packet of a connection passes these chains, and conntrack translates the rest:

1. `services` looks the destination up, and gets the number of a shape: all that a frontend's rules depend on.
2. `dispatch` goes to that shape's chain, which checks source ranges, marks for masquerade and picks a slot.
3. `translate` looks up the frontend and the slot in a map of endpoints, and does the DNAT.

The numbers travel in `meta priority`, since the mark's bits belong to network plug-ins. Only fixed chains name a large
map, because the kernel walks a map for each new chain that uses it. No set uses `typeof`, whose records crash older
releases of `nft`. The proxy never decodes another program's objects, so no other table can crash it.

A new statement needs a class in `statements` and a case in `decompiler`.
"""
