"""The same loop as execute_from_c.c, through the cimported declarations."""

from libc.stdint cimport uintptr_t

from cudnn_cy.bindings.capi cimport check_status, cudnnBackendDescriptor_t, cudnnBackendExecute, cudnnHandle_t


def repeat(uintptr_t handle, uintptr_t plan, uintptr_t pack, int calls):
    with nogil:
        for _ in range(calls):
            check_status(cudnnBackendExecute(
                <cudnnHandle_t>handle, <cudnnBackendDescriptor_t>plan, <cudnnBackendDescriptor_t>pack))
