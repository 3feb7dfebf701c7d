from instrument import Pass, ir


class Subtract(Pass):
    """Say which accesses are in loops, and make atomic additions subtract."""

    def run(self, module, context):
        flows = {function: ir.ControlFlow(function) for function in module.definitions}
        for site in context.sites:
            if site.kind == "write" and flows[site.function].loop_of(site.instruction.block):
                context.warn(f"line {site.location.line} writes in a loop")
            if site.operation == "atomicrmw.add":
                negated = site.before().binary("mul", site.instruction.operands[1], -1)
                site.instruction.set_operand(1, negated)
