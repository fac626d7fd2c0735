"""cuDNN's log, delivered to a Python callable."""

from libc.string cimport strlen

from cudnn_cy._core cimport marshal
from cudnn_cy.bindings cimport _structs, capi

import atexit

from cudnn_cy.bindings import enums

cdef object receiver = None


cdef void deliver(
    capi.cudnnSeverity_t severity, void* unused, const capi.cudnnDebug_t* debug, const char* message
) noexcept with gil:
    callback = receiver
    if callback is None:
        return
    lines = []
    while message[0]:  # each line ends with a NUL, and the message with an empty line
        lines.append(marshal.text(message))
        message += strlen(message) + 1
    callback(marshal.enum_member(severity, enums.Severity), _structs.debug_list(debug, 1)[0], "\n".join(lines))


def set_callback(mask, fptr):
    """Calls cudnnSetCallback. In every cuDNN 9.

    mask: the severities to report, as a sum of SEV_ERROR_EN, SEV_WARNING_EN and SEV_INFO_EN
    fptr: called as fptr(severity, debug, message) on the thread that logs, and must not call cuDNN itself;
        None restores cuDNN's own logging
    """
    global receiver
    cdef unsigned bits = marshal.unsigned_integer(mask, sizeof(unsigned), "set_callback: mask")
    if fptr is not None and not callable(fptr):
        raise TypeError(f"set_callback: fptr must be a callable or None, not {type(fptr).__name__}")
    cdef capi.cudnnCallback_t function = NULL
    if fptr is not None:
        function = deliver
    with nogil:
        capi.check_status(capi.cudnnSetCallback(bits, NULL, function))
    receiver = fptr


def get_callback():
    """Calls cudnnGetCallback. In every cuDNN 9.

    Returns the mask and the callback: a callable, None, or the address of one that other code set.
    """
    cdef unsigned bits = 0
    cdef void* data = NULL
    cdef capi.cudnnCallback_t function = NULL
    with nogil:
        capi.check_status(capi.cudnnGetCallback(&bits, &data, &function))
    if function == NULL:
        return bits, None
    return bits, receiver if function == deliver else <size_t>function


@atexit.register
def _detach():
    # cuDNN may log while the process ends, when Python can no longer be called.
    if receiver is not None:
        set_callback(0, None)
