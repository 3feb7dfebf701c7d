from instrument import Counters, Tool, hook, sites


class ZeroStores(Tool):
    """Find global stores that mostly write zero."""

    name = "zero-stores"
    threshold: float = 0.5
    tally = Counters("stores", "zeros")
    on_store = hook(
        sites.writes(space="global"),
        cuda="""
        tally.stores.add(site, 1);
        if (access.bits == 0) tally.zeros.add(site, 1);""",
    )

    def report(self, results):
        for site, n in results[self.tally].items():
            if n.zeros > self.threshold * n.stores:
                yield site.note(f"{n.zeros} of {n.stores} stores wrote zero")
