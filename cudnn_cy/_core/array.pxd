from cudnn_cy._core.memory cimport Memory
from cudnn_cy._core.inspection cimport View, Viewable


cdef class ArrayBase(Viewable):
    cdef Memory memory          # None if the memory is another library's
    cdef object owner           # then, what keeps it alive
    cdef object stream_owner    # the object, if there is one, whose death would destroy `stream`
    cdef object __weakref__

    # Call before queueing work that uses the array on `stream`, and queued_on after. Both need its device current, and
    # cost one comparison when everything is on the default stream.
    cdef int ready_on(self, void* stream) except -1
    cdef int queued_on(self, void* stream, bint wrote, object stream_owner) except -1


# The array that holds `stream` and `stream_owner` for all its views.
cdef inline ArrayBase whole(ArrayBase array):
    return array if array.base is None else <ArrayBase>array.base

# A DeviceArray with the dtype, device, shape and strides of `layout`, in new memory.
cdef ArrayBase new_array(const View* layout, void* stream, object stream_owner)
