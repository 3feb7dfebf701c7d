"""The guard that skipping.cu is written for."""

from instrument import Tool, guard, sites


class Refuse(Tool):
    minus_one = guard(
        sites.reads("global") | sites.reads("shared") | sites.atomics(),
        cuda="return *static_cast<const int*>(access.address) != -1;",
    )
    thirteen = guard(sites.writes(), cuda="return access.bits != 13;")
