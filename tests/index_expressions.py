"""Random kernels that read one array, and what C++'s rules say that each of their reads does."""

import operator
from dataclasses import dataclass, replace

EXACT = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<<": operator.lshift}
MASKING = {"&": operator.and_, "|": operator.or_, "^": operator.xor, ">>": operator.rshift}
TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, "!=": operator.ne}
ALL_TESTS = TESTS | {">=": operator.ge}
REGISTERS = ("threadIdx.x", "threadIdx.x", "blockIdx.x", "blockDim.x", "gridDim.x")
SMALL = (1, 2, 3, 4, 7, 8, 16, 33)
LARGE = (1 << 15, 46341, 1 << 16, 1 << 29, 1 << 30, 3 << 29)
MOST_ROUNDS = 12


class TooManyRoundsError(Exception):
    pass


class UndefinedError(Exception):
    """Signed arithmetic has overflowed, and an optimiser may have made anything of that."""


@dataclass(frozen=True)
class Number:
    type: str
    wanted: int
    """What unbounded integers give."""
    is_computed: bool = False
    is_declared: bool = False
    """Whether it is an argument, whose type the kernel's name gives."""
    has_overflowed: bool = False
    """Whether it was made by dividing a number that had wrapped."""
    is_doubtful: bool = False
    """Whether it rests on a sign that compiled code does not show, so that opinions may differ."""

    @property
    def actual(self):
        return self.seen_as(self.type)

    def seen_as(self, type):
        return self.wanted % 2**32 if type == "unsigned" else (self.wanted + 2**31) % 2**32 - 2**31

    def cast(self, type):
        changes = not self.is_computed and self.seen_as(type) != self.actual
        return replace(self, type=type, is_doubtful=self.is_doubtful or changes)

    @property
    def has_hidden_sign(self):
        return not (self.is_computed or self.is_declared) and self.seen_as("int") < 0


def common_type(left, right):
    return "unsigned" if "unsigned" in (left.type, right.type) else "int"


def quotient(a, b):
    return abs(a) // b * (-1 if a < 0 else 1)


def apply(symbol, left, right):
    type = left.type if symbol in ("<<", ">>") else common_type(left, right)
    a, b = left.seen_as(type), right.seen_as(type)
    if symbol in MASKING or symbol == "%":
        return Number(type, MASKING[symbol](a, b) if symbol in MASKING else a - quotient(a, b) * b)
    has_overflowed = left.has_overflowed or right.has_overflowed
    is_doubtful = left.is_doubtful or right.is_doubtful
    if symbol == "/":
        has_overflowed |= left.is_computed and left.wanted != a
        is_doubtful |= not left.is_computed and left.wanted != a
        return Number(type, quotient(a, b), False, False, has_overflowed, is_doubtful)
    wanted = EXACT[symbol](left.wanted, right.wanted)
    is_doubtful |= left.has_hidden_sign or right.has_hidden_sign or abs(wanted) >= 2**63
    return Number(type, wanted, True, False, has_overflowed, is_doubtful)


@dataclass(frozen=True)
class Expression:
    text: str
    type: str
    evaluate: object
    """A function of the variables, by name."""


def variable(name, type):
    return Expression(name, type, operator.itemgetter(name))


def literal(number):
    return Expression(str(number), "int", lambda _: Number("int", number))


def binary(symbol, left, right):
    type = left.type if symbol in ("<<", ">>") else common_type(left, right)

    def evaluate(names):
        a, b = left.evaluate(names), right.evaluate(names)
        is_undefinable = names.get("is_optimised") and type == "int" and symbol in EXACT
        if is_undefinable and not -(2**31) <= EXACT[symbol](a.actual, b.actual) < 2**31:
            raise UndefinedError
        return apply(symbol, a, b)

    return Expression(f"({left.text} {symbol} {right.text})", type, evaluate)


def cast(type, inner):
    return Expression(f"{type}({inner.text})", type, lambda names: inner.evaluate(names).cast(type))


def comparison(symbol, left, right):
    type = common_type(left, right)

    def evaluate(names):
        return ALL_TESTS[symbol](*(each.evaluate(names).seen_as(type) for each in (left, right)))

    return Expression(f"{left.text} {symbol} {right.text}", "bool", evaluate)


def choice(test, first, second):
    type = common_type(first, second)

    def evaluate(names):
        chosen = (first if test.evaluate(names) else second).evaluate(names)
        return replace(chosen.cast(type), is_doubtful=chosen.is_doubtful or chosen.has_hidden_sign)

    first, second = (each if each.type == type else cast(type, each) for each in (first, second))
    return Expression(f"({test.text} ? {first.text} : {second.text})", type, evaluate)


def expression(random, variables, depth):
    if not depth or random.random() < 0.15:
        return random.choice(variables)
    left, symbol = expression(random, variables, depth - 1), random.choice("++++--***<>/%&^c?")
    other = expression(random, variables, random.randrange(depth))
    if symbol == "c":
        return cast(random.choice(["int", "unsigned"]), left)
    if symbol == "?":
        return choice(comparison(random.choice([*TESTS]), left, other), left, other)
    if symbol in "<>":
        return binary(symbol * 2, left, literal(random.choice([1, 2, 5, 16, 28])))
    if symbol == "&" and random.random() < 0.5:
        return binary(symbol, left, binary("-", other, literal(1)))
    if symbol in "/%&" or random.random() < 0.3:
        other = literal(random.choice(SMALL if random.random() < 0.8 else LARGE))
    return binary(symbol, left, other)


class Kernel:
    """It may have a loop and a guard, and adds up what it reads."""

    block_sizes = (1, 2, 5)

    def __init__(self, random, name):
        self.name, self.loop, self.guard = name, None, None
        variables = [variable(each, "unsigned") for each in (*REGISTERS, "u")]
        variables += [variable(each, "int") for each in "aab"]
        if random.random() < 0.45:
            counter = variable("i", random.choice(["int", "int", "unsigned"]))
            start, limit = (expression(random, variables, random.randrange(3)) for _ in range(2))
            symbol, test = random.choice(["+<", "+<", "+<", "->", "*<"])
            step = random.choice([literal(random.choice(SMALL)), *variables[3:]])
            update = cast(counter.type, binary(symbol, counter, step))
            self.loop = cast(counter.type, start), comparison(test, counter, limit), update
            variables += [counter] * 6
        self.base = expression(random, variables, random.randint(1, 3))
        base = variable("base", self.base.type)
        if random.random() < 0.5:
            self.guard = comparison(random.choice([*TESTS]), base, expression(random, variables, 1))
        self.index = binary(random.choice("++-*"), base, expression(random, variables, 1))
        self.index = random.choice([base, self.index])

    def __str__(self):
        start, test, update = self.loop or (None, None, None)
        loop = (
            f"for ({start.type} i = {start.text}; {test.text}; i = {update.text}) " if start else ""
        )
        guard = f"if ({self.guard.text}) " if self.guard else ""
        return (
            f"__global__ void {self.name}(const int* p, int* total, int a, int b, unsigned u) {{\n"
            f"  {loop}{{ {self.base.type} base = {self.base.text}; "
            f"{guard}atomicAdd(total, p[{self.index.text}]); }}\n}}\n"
        )

    def indices(self, blocks, threads, a, b, u, is_optimised=False):
        """Those of all the reads that a launch makes."""
        given = {"a": ("int", a), "b": ("int", b), "u": ("unsigned", u)}
        names = {name: Number(*each, is_declared=True) for name, each in given.items()}
        names["is_optimised"] = is_optimised
        for number in range(blocks * threads):
            places = (number % threads,) * 2 + (number // threads, threads, blocks)
            names |= {n: Number("unsigned", v) for n, v in zip(REGISTERS, places, strict=True)}
            for _ in self._rounds(names):
                names["base"] = self.base.evaluate(names)
                if not self.guard or self.guard.evaluate(names):
                    yield self.index.evaluate(names)

    def _rounds(self, names):
        if not self.loop:
            yield
            return
        start, test, update = self.loop
        names["i"] = start.evaluate(names)
        for _ in range(MOST_ROUNDS):
            if not test.evaluate(names):
                return
            yield
            names["i"] = update.evaluate(names)
        raise TooManyRoundsError


class Tiles(Kernel):
    """Its index and its guard are made of bit fields of the thread's, as tile compilers' are."""

    block_sizes = (4, 8, 21)

    def __init__(self, random, name):
        self.name, self.loop = name, None
        thread, _, block = (cast("int", variable(r, "unsigned")) for r in REGISTERS[:3])
        sources = [thread, thread, thread, variable("b", "int"), block]
        if random.random() < 0.4:
            counter, step = variable("i", "int"), literal(random.choice([4, 8, 12]))
            self.loop = (
                literal(0),
                comparison("<", counter, literal(24)),
                binary("+", counter, step),
            )
            sources.append(counter)

        def field():
            moved = binary(random.choice(["<<", ">>"]), random.choice(sources), literal(bits(2)))
            return binary("&", moved, literal(bits(random.randint(1, 3)) << bits(2)))

        def bits(count):
            return random.getrandbits(count)

        fields = [field() for _ in range(3)]

        def joined(count):
            part = random.choice([*fields, *fields, sources[-1], literal(1 << bits(3))])
            if random.random() < 0.2:
                test = comparison(random.choice([*TESTS]), field(), literal(bits(2)))
                part = choice(test, literal(bits(6)), part)
            if random.random() < 0.3:
                part = binary("*", part, literal(random.choice([3, 16, -12])))
            return binary(random.choice("||^^+-"), joined(count - 1), part) if count else part

        self.base = joined(random.randint(1, 3))
        base = variable("base", "int")
        self.index = binary(random.choice("|^+"), base, joined(random.randint(0, 1)))
        tested = random.choice([base, fields[0], joined(1)])
        self.guard = comparison("<", tested, random.choice([variable("a", "int"), literal(9)]))


class Loops(Kernel):
    """It has one or two loops such as optimisers unroll, and a variable that they bump."""

    def __init__(self, random, name):
        self.name, self.guard, self.loops = name, None, []
        a, b, u = variable("a", "int"), variable("b", "int"), variable("u", "unsigned")
        thread, _, block, threads, blocks = (
            cast("int", variable(r, "unsigned")) for r in REGISTERS
        )
        place = binary("+", binary("*", block, threads), thread)
        firsts = [literal(0), literal(1), thread, place, binary("*", block, b), b]
        steps = [
            literal(1),
            literal(1),
            literal(3),
            literal(4),
            threads,
            binary("*", threads, blocks),
        ]
        for letter in "ij"[: random.choice([1, 1, 2])]:
            counter = variable(letter, random.choice(["int", "int", "unsigned"]))
            first, step = random.choice(firsts), random.choice(steps)
            near = binary("+", first, random.choice([b, literal(9)]))
            least = choice(comparison("<", near, a), near, a)
            last = random.choice([a, a, u, near, least, *(each[0] for each in self.loops)])
            symbol, test = random.choice(
                ["+<", "+<", "+<", ("+", "<="), "->", ("-", ">="), ("+", "!=")]
            )
            first, last = (first, last) if symbol == "+" else (last, first)
            update = cast(counter.type, binary(symbol, counter, step))
            test = comparison(test, counter, last)
            self.loops.append((counter, cast(counter.type, first), test, update))
            firsts += [counter] * 4
        bumped = variable("k", "int")
        self.bump = binary(random.choice("++-"), bumped, random.choice(steps))
        self.base = random.choice([counter, counter, bumped])
        if random.random() < 0.3:
            self.base = binary(random.choice("%/"), self.base, literal(random.choice(SMALL[2:])))
        self.index = binary(random.choice("++-*"), self.base, random.choice(firsts[1:]))
        if random.random() < 0.5:
            tested = binary(random.choice("+-"), counter, random.choice(firsts))
            self.guard = comparison(random.choice([*ALL_TESTS]), tested, random.choice([a, u, b]))

    def __str__(self):
        loops = "".join(
            f"for ({counter.type} {counter.text} = {first.text}; {test.text}; "
            f"{counter.text} = {update.text}) "
            for counter, first, test, update in self.loops
        )
        guard = f"if ({self.guard.text}) " if self.guard else ""
        return (
            f"__global__ void {self.name}(const int* p, int* total, int a, int b, unsigned u) {{\n"
            f"  int k = 0, sum = 0;\n"
            f"  {loops}{{ {guard}sum += ((volatile int*)p)[{self.index.text}]; "
            f"k = {self.bump.text}; }}\n"
            f"  atomicAdd(total, sum);\n}}\n"
        )

    def _rounds(self, names, depth=0):
        if not depth:
            names["k"] = Number("int", 0)
        if depth == len(self.loops):
            yield
            names["k"] = self.bump.evaluate(names)
            return
        counter, first, test, update = self.loops[depth]
        names[counter.text] = first.evaluate(names)
        for _ in range(3 * MOST_ROUNDS):
            if not test.evaluate(names):
                return
            yield from self._rounds(names, depth + 1)
            names[counter.text] = update.evaluate(names)
        raise TooManyRoundsError


def arguments(random, block_sizes):
    """A launch's blocks, threads, `a`, `b` and `u`."""
    chance = random.choice([0, 0, 0.3, 0.7])

    def number(*rare):
        is_large = random.random() < chance
        return random.choice([*LARGE, *rare]) if is_large else random.choice([0, *SMALL])

    a, b = (number(2**31 - 1, 2**31 - 3) * random.choice([1, 1, 1, -1]) for _ in range(2))
    return random.randint(1, 3), random.choice(block_sizes), a, b, number(2**31, 2**32 - 2)
