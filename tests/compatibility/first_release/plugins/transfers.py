from instrument import Records, Tool, hook, sites


class Transfers(Tool):
    """Warn of small copies."""

    least: int = 64
    small = Records(size="u64")
    on_copy = hook(
        sites.copies(),
        cpp="if (!event.is_memset && event.size < options::least) small.push(site, event.size);",
    )

    def report(self, results):
        for copy in results[self.small]:
            yield copy.site.finding("small-copy", f"only {copy.size} bytes", severity="warning")
