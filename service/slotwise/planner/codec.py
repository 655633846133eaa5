"""How compiled code reads and writes a message of any format.

A format is translated into a short program. Running that over the bytes leaves the header's numbers, and each array's
address and shape, in `words`. They lie in the order in which `view` takes them for the format's `kernel_view`.
"""

import ast
from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Int64Grid, Int64s
from slotwise.planner.format import Field, Format, Item, Tag, named_items
from slotwise.planner.kernel import array_at, kernel
from slotwise.planner.limits import INT32_MAX

SHORT, GARBLED = -1, -2  # What `walk` returns in place of an end.
_TAG, _FIELD, _ARRAY, _ADD, _SUBTRACT, _MULTIPLY, _MAX = range(7)
_OPERATORS: dict[type[ast.AST], int] = {ast.Add: _ADD, ast.Sub: _SUBTRACT, ast.Mult: _MULTIPLY}


class Codec(NamedTuple):
    program: Int64Grid  # [instructions, 4] An operation and three operands.
    words: Int64s  # Kernels write to these, so each thread needs a codec of its own.


class Translation:
    """A format's codec, and where it leaves what it finds."""

    def __init__(self, format: Format) -> None:
        self._constants = format.constants
        self._program: list[tuple[int, int, int, int]] = []
        self._words: list[int] = []
        self.word_of = {item.name: self._new_words(1 + item.ndim) for item in named_items(format.kind)}
        self.count_of: dict[str, int] = {}  # The word that has an array's number of entries.
        self._new_words(4)  # These stay 0, so the view of a subclass with one more array finds that array empty.
        for item, dtype in format.dtypes.items():
            self._translate(item, dtype.itemsize)
        self.codec = Codec(np.array(self._program, np.int64), np.array(self._words, np.int64))

    def _translate(self, item: Item, itemsize: int) -> None:
        word = self.word_of[item.name] if item.name in self.word_of else self._new_words(1 + item.ndim)
        if isinstance(item, Tag):
            self._program.append((_TAG, word, item.number, itemsize))
            self._words[word] = item.number
        elif isinstance(item, Field):
            self._program.append((_FIELD, word, len(item.choices) - 1 if item.choices else INT32_MAX, itemsize))
        else:
            for its_word, axis in enumerate(item.axes, word + 1):
                self._program.append((_ADD, its_word, self._evaluate(axis), self._new_words(1)))
            count = word + 1
            for its_word in range(word + 2, word + 1 + item.ndim):
                count = self._operate(_MULTIPLY, count, its_word)
            self.count_of[item.name] = count
            self._program.append((_ARRAY, word, count, itemsize))

    def _evaluate(self, node: ast.expr) -> int:
        """Returns the word that will hold the result."""
        if isinstance(node, ast.BinOp):
            return self._operate(_OPERATORS[type(node.op)], self._evaluate(node.left), self._evaluate(node.right))
        if isinstance(node, ast.Call):
            return self._operate(_MAX, *map(self._evaluate, node.args))
        text = ast.unparse(node)
        if text in self.word_of:
            return self.word_of[text]
        self._words.append(int(self._constants.get(text, text)))
        return len(self._words) - 1

    def _operate(self, operation: int, left: int, right: int) -> int:
        self._program.append((operation, result := self._new_words(1), left, right))
        return result

    def _new_words(self, count: int) -> int:
        self._words += [0] * count
        return len(self._words) - count


@kernel
def walk(codec: Codec, address: int, at: int, length: int, is_writing: bool) -> int:
    """Find the arrays of the message that starts `at` bytes into a buffer, and return where it ends.

    Reading takes the header from the bytes, which need not be trusted. Writing takes it from `words`, and zeroes the
    gaps. Unless the result is SHORT or GARBLED, every array lies within the buffer's `length`.
    """
    program, words = codec
    for row in range(len(program)):
        operation, word, first, second = program[row, 0], program[row, 1], program[row, 2], program[row, 3]
        if operation >= _ADD:
            left, right = words[first], words[second]
            result = left + right if operation == _ADD else left * right if operation == _MULTIPLY else left - right
            # No buffer is this long, and a capped value cannot overflow in the next product.
            words[word] = min(max(left, right) if operation == _MAX else result, INT32_MAX)
            continue
        start = (at + second - 1) & -second
        end = start + second * (words[first] if operation == _ARRAY else 1)
        if not start <= end <= length:
            return SHORT
        for byte in range(at, start if is_writing else at):
            array_at(address, length, np.uint8)[byte] = 0
        at, narrow, wide = end, array_at(address + start, 1, np.uint32), array_at(address + start, 1, np.int64)
        if operation == _ARRAY:
            words[word] = address + start
        elif is_writing and second == 4:
            narrow[0] = words[word]
        elif is_writing:
            wide[0] = words[word]
        elif operation == _FIELD:
            words[word] = narrow[0] if second == 4 else wide[0]
            if second == 4 and words[word] > first:
                return GARBLED
        elif wide[0] != first:
            return GARBLED
    return at
