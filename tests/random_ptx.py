"""Random PTX, with what it must compute worked out by Python's arithmetic.

The programs reuse registers, guard instructions, branch, loop, shadow names in braces, and reach
memory through addresses that are merged and moved.
"""

import operator

HEAD = ".version 8.0\n.target sm_75\n.address_size 64\n"
REGISTERS, WORDS, MASK = 6, 16, 2**32 - 1
NOTABLE = (0, 1, 2, 7, 31, 32, 33, 255, 2**31 - 1, 2**31, MASK)


def signed(number, bits=32):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def wide(text):
    return "{ .reg .b64 t, u; .reg .b16 h, k; " + text + " }"


OPERATIONS = {
    "add.s32 D, A, B;": operator.add,
    "sub.s32 D, A, B;": operator.sub,
    "xor.b32 D, A, B;": operator.xor,
    "mov.b32 D, B;": lambda a, b: b,
    "mad.lo.s32 D, A, B, A;": lambda a, b: a * b + a,
    "mul.hi.s32 D, A, B;": lambda a, b: signed(a) * signed(b) >> 32,
    "mul.hi.u32 D, A, B;": lambda a, b: a * b >> 32,
    "shl.b32 D, A, B;": lambda a, b: a << min(b, 32),
    "shr.u32 D, A, B;": lambda a, b: a >> min(b, 32),
    "shr.s32 D, A, B;": lambda a, b: signed(a) >> min(b, 32),
    "min.s32 D, A, B;": lambda a, b: min(signed(a), signed(b)),
    "max.u32 D, A, B;": max,
    "abs.s32 D, A;": lambda a, b: abs(signed(a)),
    "neg.s32 D, A;": lambda a, b: -a,
    "not.b32 D, A;": lambda a, b: ~a,
    "clz.b32 D, A;": lambda a, b: 32 - a.bit_length(),
    "popc.b32 D, A;": lambda a, b: a.bit_count(),
    "rem.s32 D, A, 7;": lambda a, b: abs(signed(a)) % 7 * (-1 if signed(a) < 0 else 1),
    "div.u32 D, A, 10;": lambda a, b: a // 10,
    "bfe.s32 D, A, 3, 9;": lambda a, b: signed(a >> 3, 9),
    "bfe.u32 D, A, 28, 9;": lambda a, b: a >> 28,
    "cvt.s32.s8 D, A;": lambda a, b: signed(a, 8),
    "cvt.u8.u32 D, A;": lambda a, b: a & 255,
    "prmt.b32 D, A, B, 0x5410;": lambda a, b: a & 0xFFFF | b << 16,
}
SEQUENCES = {
    wide("mul.wide.s32 t, A, B; shr.u64 t, t, 20; cvt.u32.u64 D, t;"): (
        lambda a, b: signed(a) * signed(b) >> 20
    ),
    wide("mov.b64 t, {A, A}; mad.wide.u32 u, A, B, t; mov.b64 {_, D}, u;"): (
        lambda a, b: (a << 32 | a) + a * b >> 32
    ),
    wide("mov.b32 {h, k}, A; add.s16 h, h, k; cvt.s32.s16 D, h;"): (
        lambda a, b: signed(a + (a >> 16), 16)
    ),
    "{ .reg .b32 t; add.cc.u32 t, A, B; addc.u32 D, t, 0; }": lambda a, b: a + b + (a + b >> 32),
}
TESTS = {
    "lt.s32": lambda a, b: signed(a) < signed(b),
    "hs.u32": operator.ge,
    "ne.b32": operator.ne,
}
# Each makes `t` the address of word A of an array, in its own way.
_INDEX = f".reg .b64 t, i; .reg .b32 s, j; and.b32 j, A, {WORDS - 1}; mul.wide.u32 i, j, 4; "
PLACES = {
    ("global", ".global", "t"): "add.s64 t, i, %data;",
    ("global", "", "t+8"): "sub.s64 t, %data, 8; add.s64 t, t, i;",
    ("shared", ".shared", "s"): "mov.u32 s, tile; mad.lo.s32 s, j, 4, s;",
    ("shared", "", "t"): "cvta.shared.u64 t, tile; add.s64 t, t, i;",
    ("local", ".local", "t"): "mov.u64 t, frame; add.s64 t, t, i;",
    ("chosen", "", "t"): "add.s64 t, %chosen, i;",
}
POINTERS = {
    "global": "mov.b64 %chosen, %data;",
    "shared": "cvta.shared.u64 %chosen, tile;",
    "local": "cvta.local.u64 %chosen, frame;",
}


class Program:
    """Each method gives some PTX, and a function that does the same to a dict of registers."""

    def __init__(self, random):
        self._random, self._labels = random, 0

    def kernel(self, name, length):
        """The kernel takes an array of `WORDS` words and then the registers, which it changes."""
        text, run = self._sequence(length, 0)
        offsets = [(f"%r{n}", 4 * (WORDS + n)) for n in range(REGISTERS)]
        lines = [
            f".visible .entry {name}(.param .u64 data) {{",
            f".reg .b32 %r<{REGISTERS}>; .reg .b64 %data, %chosen; .reg .pred %p<2>;",
            f".shared .align 4 .b8 tile[{4 * WORDS}]; .local .align 4 .b8 frame[{4 * WORDS}];",
            "ld.param.u64 %data, [data]; mov.b64 %chosen, %data;",
            "mov.pred %p0, 0; mov.pred %p1, 1;",
            *(f"st.shared.u32 [tile+{4 * n}], {n};" for n in range(WORDS)),
            *(f"st.local.u32 [frame+{4 * n}], {n};" for n in range(WORDS)),
            *(f"ld.global.u32 {register}, [%data+{at}];" for register, at in offsets),
            text,
            *(f"st.global.u32 [%data+{at}], {register};" for register, at in offsets),
            "ret; }\n",
        ]

        def expected(words):
            state = {register: words[at // 4] for register, at in offsets}
            state |= {"%p0": False, "%p1": True, "global": words[:WORDS]}
            state |= {"shared": [*range(WORDS)], "local": [*range(WORDS)]}
            state["chosen"] = state["global"]
            run(state)
            return state["global"] + [state[register] for register, _ in offsets]

        return "\n".join(lines), expected

    def _register(self):
        return f"%r{self._random.randrange(REGISTERS)}"

    def _label(self):
        self._labels += 1
        return f"$L{self._labels}"

    def _guard(self, is_optional=True):
        name, wanted = f"%p{self._random.randrange(2)}", self._random.random() < 0.5
        if is_optional and self._random.random() < 0.6:
            return "", lambda state: True
        return f"@{'' if wanted else '!'}{name} ", lambda state: state[name] == wanted

    def _sequence(self, length, depth):
        kinds = [self._compute] * 5 + [self._compare, self._access] * 2 + [self._choose]
        kinds += [self._skip, self._loop, self._switch, self._shadow] if depth < 3 else []
        texts, steps = zip(*(self._random.choice(kinds)(depth) for _ in range(length)), strict=True)
        return "\n".join(texts), lambda state: [step(state) for step in steps]

    def _compute(self, _):
        form, compute = self._random.choice([*OPERATIONS.items(), *SEQUENCES.items()])
        guard, holds = self._guard() if form in OPERATIONS else ("", lambda state: True)
        d, a = self._register(), self._register()
        b = self._random.choice([self._register(), self._random.choice(NOTABLE)])

        def step(state):
            if holds(state):
                state[d] = compute(state[a], state.get(b, b)) & MASK

        return guard + form.replace("D", d).replace("A", a).replace("B", str(b)), step

    def _compare(self, _):
        (name, test), a, b = (
            self._random.choice([*TESTS.items()]),
            *(self._register() for _ in "ab"),
        )
        comparison, type = name.split(".")

        def step(state):
            outcome, other = test(state[a], state[b]), state["%p1"]
            state["%p0"], state["%p1"] = outcome ^ other, (not outcome) ^ other

        return f"setp.{comparison}.xor.{type} %p0|%p1, {a}, {b}, %p1;", step

    def _choose(self, _):
        (space, text), (guard, holds) = self._random.choice([*POINTERS.items()]), self._guard()
        return guard + text, lambda state: holds(state) and state.update(chosen=state[space])

    def _access(self, _):
        (array, space, address), text = self._random.choice([*PLACES.items()])
        index, data, (guard, holds) = self._register(), self._register(), self._guard()
        kind = self._random.choice(["st", "ld.u32", "ld.s8"])
        access = f"ld{space}{kind[2:]} {data}, [{address}];"
        access = f"st{space}.u32 [{address}], {data};" if kind == "st" else access

        def step(state):
            words, at = state[array], state[index] % WORDS
            if holds(state) and kind == "st":
                words[at] = state[data]
            elif holds(state):
                state[data] = signed(words[at], 8 if kind == "ld.s8" else 32) & MASK

        return f"{{ {_INDEX.replace('A', index)} {text} {guard}{access} }}", step

    def _skip(self, depth):
        (guard, holds), end = self._guard(is_optional=False), self._label()
        text, run = self._sequence(3, depth + 1)
        return f"{guard}bra {end};\n{text}\n{end}:", lambda state: holds(state) or run(state)

    def _loop(self, depth):
        """Its label and its registers have the same names as those of any loop around it."""
        (text, run), count = self._sequence(3, depth + 1), self._register()
        return (
            f"{{ .reg .b32 n; .reg .pred more; and.b32 n, {count}, 3;\nagain:\n{text}\n"
            "sub.s32 n, n, 1; setp.ge.s32 more, n, 0; @more bra again; }",
            lambda state: [run(state) for _ in range(state[count] % 4 + 1)],
        )

    def _switch(self, depth):
        """The first case falls into the second, and two entries of the table are alike."""
        (first, run_first), (second, run_second) = (self._sequence(2, depth + 1) for _ in "ab")
        index, (a, b, end, table) = self._register(), (self._label() for _ in range(4))
        cases = [[run_first, run_second], [run_second], [], [run_second]]
        return (
            f"{{ .reg .b32 n; and.b32 n, {index}, 3;\n{table}: .branchtargets {a}, {b}, {end}, {b};"
            f"\nbrx.idx n, {table};\n{a}:\n{first}\n{b}:\n{second}\n{end}: }}",
            lambda state: [run(state) for run in cases[state[index] % 4]],
        )

    def _shadow(self, depth):
        (text, run), name = self._sequence(3, depth + 1), self._register()

        def step(state):
            outer, state[name] = state[name], 5
            run(state)
            state[name] = outer

        return f"{{ .reg .b32 {name}; mov.b32 {name}, 5;\n{text}\n}}", step
