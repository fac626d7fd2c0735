"""The hand-written part of the bindings: argument checks, and the calls whose types C does not state."""

# These modules and the generated ones import each other, which works only if the generated package begins.
import cudnn_cy.bindings  # noqa: F401
