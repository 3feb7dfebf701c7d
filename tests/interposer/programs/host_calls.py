from instrument import Counters, Records, Tool, hook, sites


class HostCalls(Tool):
    """Count launches, and record the sizes of allocations."""

    calls = Counters("launches")
    allocations = Records(size="u64")
    on_launch = hook(sites.launches(), cpp="calls.launches.add(site, 1);")
    on_allocate = hook(sites.allocations(), cpp="allocations.push(site, event.size);", when="after")

    def report(self, results):
        for site, counts in results[self.calls].items():
            yield site.measurement(count=counts.launches)
        for each in results[self.allocations]:
            yield each.site.finding("size", str(each.size), severity="note")
