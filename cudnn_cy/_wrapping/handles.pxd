from cudnn_cy._core.marshal cimport Resource

cdef Resource required(value, type cls, const char* where)
cdef Resource optional(value, type cls, const char* where)
cdef Resource spare(type cls)
cdef Resource finalized(value, int kind, const char* where)
cdef object held_by(Resource holder, void* ptr, cls)
