from instrument import Records, Tool, hook, ir, sites


def stores_a_float(site):
    return site.instruction.element_type == ir.FLOAT


class NanStores(Tool):
    """Report each line that stores a float NaN, with the first thread that did."""

    nans = Records(block="u64", thread="u32")
    on_store = hook(
        sites.writes().where(stores_a_float),
        cuda="""
        if (isnan(access.value<float>()))
          nans.push(site, instrument::block_in_grid(), instrument::thread_in_block());""",
    )

    def report(self, results):
        threads = {}
        for nan in results[self.nans]:
            threads.setdefault(nan.site, []).append((nan.block, nan.thread))
        for site, culprits in threads.items():
            block, thread = min(culprits)
            message = f"thread {thread} of block {block} stored a NaN"
            yield site.finding("nan", message, count=len(culprits))
