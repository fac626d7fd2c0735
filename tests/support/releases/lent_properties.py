"""A pytest plugin (-p support.releases.lent_properties) for bindings older than 9.8 on a library that is not.

Such bindings cannot describe a GPU, so without one the compiler would never get as far as an engine. This makes the
real descriptor through the C API and sets it by number; everything else goes through the older bindings.
"""

import ctypes
import functools

from cudnn_cy import bindings as b
from cudnn_cy._compiler import target, versions
from cudnn_cy._core import loader

KIND, JSON = 38, 2702
ATTRIBUTES = {b.backend.Engine: 1307, b.backend.EngineHeuristics: 204}


@functools.cache
def properties(text):
    cudnn, descriptor, content = ctypes.CDLL(loader.load().path), ctypes.c_void_p(), text.encode()
    size, char = ctypes.c_int64(len(content) + 1), int(b.BackendAttributeType.CHAR)
    if (
        cudnn.cudnnBackendCreateDescriptor(KIND, ctypes.byref(descriptor))
        or cudnn.cudnnBackendSetAttribute(descriptor, JSON, char, size, content)
        or cudnn.cudnnBackendFinalize(descriptor)
    ):
        raise ValueError("cuDNN refused it")
    return b.backend.Tensor.from_ptr(descriptor.value)  # any class will do to carry the address


def taking_properties(initialize, attribute):
    @functools.wraps(initialize)
    def wrapper(self, *, deviceprop=None, **rest):
        initialize(self, **rest)
        if deviceprop is not None:
            self.set_attribute(attribute, b.BackendAttributeType.BACKEND_DESCRIPTOR, deviceprop)

    return wrapper


def pytest_configure():
    assert b.VERSION < versions.DEVICE_PROPERTIES <= b.get_version()
    versions.DEVICE_PROPERTIES, target._properties = 0, properties
    for kind, attribute in ATTRIBUTES.items():
        kind.__init__ = taking_properties(kind.__init__, attribute)
