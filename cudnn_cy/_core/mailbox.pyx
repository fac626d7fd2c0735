"""One word of host memory that every GPU can write. A kernel leaves a code there for an index that is out of range."""

from libc.stdint cimport int64_t, uintptr_t

from cudnn_cy._core cimport driver

cdef enum:
    PORTABLE_AND_MAPPED = 3

OPERATIONS = []  # by code, counted from 1. A code is an argument of its kernel, so it holds for one process only.
_CAUSES = {"multinomial": "a weight was negative, infinite or NaN, or all of a row's were 0"}
_CAUSES["repeat_interleave"] = "a count was negative, or the counts did not add up to output_size"
_CAUSES["grouped_mm"] = "an offset was negative, less than the one before it, or past the end"
_CAUSES["varlen_attn"] = "a boundary was outside the tokens or decreased, or a sequence was over max_q or max_k"
_CAUSES["fp8 attention"] = "the scale of the query or of the key was negative"

cdef int64_t unused = 0
cdef volatile int64_t* word = &unused


def code_of(operation):
    if operation not in OPERATIONS:
        OPERATIONS.append(operation)
    return OPERATIONS.index(operation) + 1


def address():
    """It needs a current GPU."""
    global word
    cdef void* memory
    if word == &unused:
        driver.check(driver.cu.MemHostAlloc(&memory, sizeof(int64_t), PORTABLE_AND_MAPPED))
        word = <int64_t*>memory
        word[0] = 0
    return <uintptr_t>word


cdef bint has_report() noexcept nogil:
    return word[0] != 0


cpdef int check() except -1:
    if word == &unused or driver.is_forked() or word[0] == 0:
        return 0
    code, word[0] = word[0], 0
    cause = _CAUSES.get(OPERATIONS[code - 1], "an index, label or length was out of range")
    raise IndexError(
        f"{OPERATIONS[code - 1]}: {cause}, so that call's result is not valid. "
        "The GPU reports this after the call, which may be an earlier one than this."
    )
