from cudnn_cy._tracing.signature cimport Invocation

# Adds autocast's dtype, if that is on, to the signature.
cdef int add_autocast(Invocation call) except -1

# Whether autograd or a transformation must see the call. Raises ValueError under one that cannot.
cdef bint is_transformed(Invocation call, object name) except -1

# Tells autograd that these slots have been written.
cdef int advance_versions(Invocation call, tuple written) except -1

# One int64 from PyTorch's generator, drawn on its current stream.
cdef object new_key(int device)

# `function`, kept from torch.compile, which would trace its frames after a graph break.
cdef object untraced(object function)
