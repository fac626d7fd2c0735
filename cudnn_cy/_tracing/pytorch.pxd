from cudnn_cy._tracing.signature cimport Invocation

# Raises ValueError under a transformation of PyTorch's that would not see the call.
cdef int refuse_transformations(Invocation call, object name) except -1

# Tells autograd that these slots have been written.
cdef int advance_versions(Invocation call, tuple written) except -1

# One int64 from PyTorch's generator, drawn on its current stream.
cdef object new_key(int device)
