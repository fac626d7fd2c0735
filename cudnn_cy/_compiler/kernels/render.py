"""A scheduled kernel as CUDA source: the loops of each schedule around the statements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cudnn_cy._compiler.kernels import loops, schedules
from cudnn_cy._compiler.kernels.index import Loop
from cudnn_cy._compiler.kernels.loops import Expression, Kernel
from cudnn_cy._compiler.kernels.schedules import MOST_ROW_THREADS, THREADS, Schedule
from cudnn_cy._compiler.kernels.statements import TYPES, Arguments, Scope
from cudnn_cy._compiler.places import Place

NARROW_LIMIT = 2**31 - 2**24  # of elements that 32-bit indices serve; the margin is for threads past the end
MOST_PREFETCHED = 6


class Rendered(NamedTuple):
    """Kernels with the same `body` are the same code."""

    body: str
    arrays: list[Place]
    numbers: bytes


def render(kernel: Kernel, schedule: Schedule, extent: int, backwards: bool) -> Rendered:
    """`extent` is the size of the largest value that it indexes. With `backwards` it starts at its arrays' end."""
    accesses = [*(load.detail for load in kernel.loads), *(store.access for store in kernel.stores)]
    sizes = [loops.steps_of([*kernel.kept, *kernel.reduced]), *(access.place.span for access in accesses)]
    arguments = Arguments(max(*sizes, extent) >= NARROW_LIMIT)
    lines = _Renderer(kernel, schedule, arguments, backwards).lines()
    most = MOST_ROW_THREADS if schedule.kind == "rows" else THREADS
    header = [f"#define WIDE {int(arguments.is_wide)}", f"#define THREADS {most}"]
    header += [f"#define ARRAYS {len(arguments.arrays)}", f"#define NUMBERS {' '.join(arguments.fields)}"]
    numbers = bytes(arguments.numbers) + bytes(-len(arguments.numbers) % 8)
    return Rendered("\n".join([*header, "// BODY", *lines]), list(arguments.arrays), numbers)


class _Renderer:
    def __init__(self, kernel: Kernel, schedule: Schedule, arguments: Arguments, backwards: bool) -> None:
        self.kernel, self.schedule, self.arguments, self.backwards = kernel, schedule, arguments, backwards
        self.lanes, self.word = schedule.lanes, arguments.word
        self.counters: dict[Loop, str] = dict(zip(self.lanes.counters.counters, ("i", "j", "j2"), strict=False))
        self.counters |= {schedule.part: "part"} if schedule.part else {}
        self.outer = Scope(arguments, self.lanes, self.counters)
        self.inner = frozenset(kernel.reduced or kernel.kept)

    def lines(self) -> list[str]:
        frames = {"elementwise": self._elementwise, "transpose": self._transpose}
        body = frames.get(self.schedule.kind, self._reduction)()
        if self.schedule.part:  # its blocks run all at once, so the order is that of its loop
            return body
        return [f"if ({self.word(self.backwards)}) block = {self.word(self.schedule.blocks - 1)} - block;", *body]

    def _scope(self) -> Scope:
        return Scope(self.arguments, self.lanes, self.counters, self.outer, self.inner)

    def _prefetchable(self, roots: Sequence[Expression]) -> list[Expression]:
        needed = set(loops.reachable(roots, stop_at_reductions=True))
        direct = [x for x in self.kernel.streamed if x in needed and not x.lookups and x not in self.schedule.turned]
        return direct[:MOST_PREFETCHED]

    def _prefetch(
        self, loads: Sequence[Expression], position: Sequence[str]
    ) -> tuple[list[str], dict[Expression, str]]:
        """Loads for all of a thread's items before any is used, so that they are in flight together."""
        scope, names, declarations = self._scope(), {}, []
        for load in loads:
            name, width = self.arguments.variable(), self.lanes.width if self.lanes.varies(load) else 1
            declarations.append(f"Vector<{TYPES[load.dtype]}, {width}> {name}[{self.schedule.items}];")
            names[load] = f"{name}[k].of[{'l' if width > 1 else 0}]"
            text = scope.load(load.detail, "valid")
            if self.lanes.is_vector(load.detail):
                scope.shared.append(f"{name}[k] = {text};")
            else:
                (scope.per_lane if width > 1 else scope.shared).append(f"{names[load]} = {text};")
        return [*declarations, self._each_item(), *position, *scope.flush(), "}"] * bool(loads), names

    def _each_item(self) -> str:
        return f"UNROLLED for (int k = 0; k < {self.schedule.items}; k++) {{"

    def _items(
        self, position: Sequence[str], known: Mapping[Expression, str], work: Callable[[Scope], None]
    ) -> list[str]:
        scope = self._scope()
        scope.known.update(known.items())
        work(scope)
        return [self._each_item(), *position, "if (valid) {", *scope.flush(), "}", "}"]

    def _store_elements(self, scope: Scope) -> None:
        for store in filter(self.kernel.is_per_element, self.kernel.stores):
            scope.store(store)

    def _stored_items(self, position: Sequence[str], known: Mapping[Expression, str]) -> list[str]:
        roots = [root for store in self.kernel.stores for root in store.roots]
        loads, names = self._prefetch(self._prefetchable(roots) if self.schedule.items > 1 else [], position)
        return [*loads, *self._items(position, {**names, **known}, self._store_elements)]

    def _elementwise(self) -> list[str]:
        first = f"((Index)block * {self.schedule.items} + k) * {THREADS} + threadIdx.x"
        position = [f"const Index j = ({first}) * {self.lanes.width};"]
        position.append(f"const bool valid = j < {self.word(self.lanes.counter.size)};")
        items = self._stored_items(position, {})
        return [*self.outer.flush(), *items]

    def _transpose(self) -> list[str]:
        """`j` runs along the fastest axis of the result, and `j2` along that of the turned loads."""
        schedule, side, (_, across, down) = self.schedule, self.schedule.side, self.lanes.counters.counters
        assert schedule.turned_lanes is not None
        tiles = [-(-counter.size // side) for counter in (across, down)]
        lines = [
            f"const Index strip = (Index)block / {self.arguments.divisor(tiles[0])};",
            f"const Index i = strip / {self.arguments.divisor(tiles[1])};",
            f"const Index left = (block - strip * {self.word(tiles[0])}) * {side};",
            f"const Index top = (strip - i * {self.word(tiles[1])}) * {side};",
        ]
        inside = f"const bool valid = j < {self.word(across.size)} && j2 < {self.word(down.size)};"

        def position(number: str, width: int, fast: str, slow: str) -> list[str]:
            return [
                f"const int cell = (({number}) * {THREADS} + threadIdx.x) * {width};",
                f"const int {fast} = cell % {side}, {slow} = cell / {side};",
                "const Index j = left + column, j2 = top + row;",
                inside,
            ]

        width, names = schedule.turned_lanes.width, {}
        scope = Scope(self.arguments, schedule.turned_lanes, self.counters, self.outer, self.inner)
        for load in schedule.turned:
            tile, text = self.arguments.variable(), scope.load(load.detail, "valid")
            lines.append(f"__shared__ Tile<{TYPES[load.dtype]}, {side}> {tile};")
            if schedule.turned_lanes.is_vector(load.detail):
                scope.shared.append(f"const auto {tile}_part = {text};")
                text = f"{tile}_part.of[l]"
            scope.per_lane.append(f"{tile}[column][row + l] = {text};")
            names[load] = f"{tile}[column{' + l' * self.lanes.varies(load)}][row]"
        lines += [*self.outer.flush(), f"UNROLLED for (int k = 0; k < {side * side // (THREADS * width)}; k++) {{"]
        filling = scope.flush()
        if any(x.lookups for x in schedule.turned):
            filling = ["if (valid) {", *filling, "}"]  # a table of positions ends where the array does
        lines += [*position("k", width, "row", "column"), *filling, "}", "__syncthreads();"]
        items = self._stored_items(position("start + k", self.lanes.width, "column", "row"), names)
        count = side * side // (THREADS * self.lanes.width)
        return [
            *lines,
            *self.outer.flush(),
            f"for (int start = 0; start < {count}; start += {schedule.items}) {{",
            *items,
            "}",
        ]

    def _reduction(self) -> list[str]:
        """`i` is the result that the thread works for, and `j` runs over the reduced loops."""
        kernel, schedule, width = self.kernel, self.schedule, self.lanes.width
        kept, reduced = self.lanes.counters.counters
        is_rows = schedule.kind == "rows"
        (along, beside), (kept_width, reduced_width) = ("xy", (1, width)) if is_rows else ("yx", (width, 1))
        part = f"(Index)block / {self.arguments.divisor(schedule.groups)}" if schedule.part else "0"
        group = f"block - part * {self.word(schedule.groups)}" if schedule.part else "(Index)block"
        lines = [
            f"__shared__ Exchange<{schedules.shared_bytes(kernel, schedule)}> exchange;",
            f"const Index part = {part};",
            f"const Index own = (({group}) * blockDim.{beside} + threadIdx.{beside}) * {kept_width};",
            f"const bool has_result = own < {self.word(kept.size)};",
            "const Index i = has_result ? own : 0;",
            f"const Index length = has_result ? {self.word(reduced.size)} : 0;",
            f"const Index stride = blockDim.{along} * {reduced_width};",
            f"const Index first = part * stride * {schedule.items} + threadIdx.{along} * {reduced_width};",
        ]
        position = [f"const Index ahead = {'first' if schedule.is_resident else 'start'} + k * stride;"]
        mirrored = f"{self.word(self.backwards)} ? length - {reduced_width} - ahead : " if schedule.part else ""
        position += ["const bool valid = ahead < length;", f"const Index j = {mirrored}ahead;"]
        step = f"stride * {schedule.items} * {self.word(schedule.parts)}"

        elements = [store.expression for store in kernel.stores if kernel.is_per_element(store)]
        last = max([0, *(each.level for each in elements), *(each.level - 1 for each in kernel.reductions)])
        known: dict[Expression, str] = {}
        if schedule.is_resident:
            terms = [x for each in kernel.reductions for x in each.operands]
            loads, known = self._prefetch(self._prefetchable([*elements, *terms]), position)
            lines += loads
        for number in range(last + 1):
            names = {each: self.arguments.variable() for each in kernel.reductions if each.level == number + 1}

            def work(scope: Scope, names: Mapping[Expression, str] = names, stores: bool = number == last) -> None:
                for reduction, name in names.items():
                    terms = ", ".join(map(scope.value, reduction.operands))
                    scope.per_lane.append(f"{name}[{'0' if schedule.is_resident else 'l'}].add({terms});")
                if stores:  # in the last pass, so that a result may overwrite an operand
                    self._store_elements(scope)

            if schedule.is_resident:
                loop = self._items(position, known, work)
            else:
                roots = [x for each in names for x in each.operands] + elements * (number == last)
                loads, known = self._prefetch(self._prefetchable(roots), position)
                items = self._items(position, known, work)
                loop = [f"ROLLED for (Index start = first; start < length; start += {step}) {{", *loads, *items, "}"]
            count = 1 if schedule.is_resident else width
            lines += [*self.outer.flush(), *(f"{_accumulator(each)} {name}[{count}];" for each, name in names.items())]
            lines += [*loop, *(f"combine_{schedule.kind}({name}, exchange.bytes);" for name in names.values())]
            self.outer.known.update({x: f"{name}[{'l' if kept_width > 1 else 0}]" for x, name in names.items()})
        for store in kernel.stores:
            if not kernel.is_per_element(store):
                self.outer.store(store, f"has_result && threadIdx.{along} == 0")
        return [*lines, *self.outer.flush()]


def _accumulator(reduction: Expression) -> str:
    name = reduction.detail[0]
    fields = [field for field in schedules.FIELDS.get(name, ("value",)) if field in ("value", "position")]
    return f"{name}<{', '.join(TYPES[loops.field_type(reduction, field)] for field in fields)}>"
