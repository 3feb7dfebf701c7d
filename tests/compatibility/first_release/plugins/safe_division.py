from instrument import Pass, ir


class SafeDivision(Pass):
    """Make integer division by zero give a chosen result on the device."""

    result: int = 0

    def run(self, module, context):
        for function in module.definitions:
            for division in function.instructions:
                if division.opcode in ("sdiv", "udiv") and not division.operands[1].as_int:
                    self.protect(division)

    def protect(self, division):
        type, (dividend, divisor) = division.type, division.operands
        builder = ir.Builder.before(division)
        by_zero = builder.compare("eq", divisor, 0)
        divisor = builder.select(by_zero, ir.Value.integer(type, 1), divisor)
        quotient = builder.binary(division.opcode, dividend, divisor)
        division.replace_with(
            builder.select(by_zero, ir.Value.integer(type, self.result), quotient)
        )
