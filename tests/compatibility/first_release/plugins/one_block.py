from instrument import Tool, guard, sites


class OneBlock(Tool):
    """Let only the first block's atomics through."""

    first_only = guard(sites.atomics(), cuda="return blockIdx.x == 0;")
