"""Turns a copy of the installed headers into those of releases that never were."""

import re

WIDGETS = """
#pragma once
#include <stdbool.h>
#include "cudnn_ops.h"

#define CUDNN_WIDGET_MAX_TEETH (1 << 5)
typedef enum { CUDNN_WIDGET_MODE_ROUND = 0, CUDNN_WIDGET_MODE_3D = 7 } cudnnWidgetMode_t;
typedef struct cudnnWidgetStruct *cudnnWidgetDescriptor_t;

cudnnStatus_t CUDNNWINAPI cudnnCreateWidgetDescriptor(cudnnWidgetDescriptor_t *widgetDesc);
cudnnStatus_t CUDNNWINAPI cudnnDestroyWidgetDescriptor(cudnnWidgetDescriptor_t widgetDesc);
cudnnStatus_t CUDNNWINAPI cudnnSetWidgetDescriptor(
    cudnnWidgetDescriptor_t widgetDesc, cudnnWidgetMode_t mode, double lambda, int nbDims, const int dimA[]);
cudnnStatus_t CUDNNWINAPI cudnnGetWidgetDescriptor(
    cudnnWidgetDescriptor_t widgetDesc, cudnnWidgetMode_t *mode, double *lambda, bool *global);
cudnnStatus_t CUDNNWINAPI cudnnWidgetForward(
    cudnnHandle_t handle, cudnnWidgetDescriptor_t widgetDesc, const void *alpha,
    cudnnTensorDescriptor_t inDesc, const void *in, cudnnTensorDescriptor_t yDesc, void *y);
cudnnStatus_t CUDNNWINAPI cudnnWidgetPolish(int from, bool is, int include, const float *table);
"""


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.S)
    assert count, f"{path.name} has no {pattern}"
    path.write_text(text)


def append(path, text):
    path.write_text(f"{path.read_text()}\n{text}\n")


def add_member(folder, enum, member):
    """At the end, where it renumbers no other."""
    header = folder / "cudnn_graph.h"
    header.write_text(re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.S))
    edit(header, rf",?\s*\}}\s*{enum}\b", f", {member} }} {enum}")


def remove_function(header, name):
    edit(header, rf"(CUDNN_DEPRECATED\s+)?cudnnStatus_t\s+CUDNNWINAPI\s+{name}\(.*?\);", "")


def renumbered(text, version):
    for part, number in zip(("MAJOR", "MINOR", "PATCH"), version.split("."), strict=False):
        text = re.sub(rf"(#define CUDNN_(?:[A-Z]+_)?{part}(?:LEVEL)?) \d+", rf"\1 {number}", text)
    return text


def renumber(folder, version):
    for header in folder.glob("*.h"):
        header.write_text(renumbered(header.read_text(), version))


def make_future(folder):
    """9.99: a new header, enum, descriptor type, backend kind and attributes, and two functions fewer."""
    renumber(folder, "9.99.0")
    (folder / "cudnn_widget.h").write_text(WIDGETS)
    edit(folder / "cudnn.h", '#include "cudnn_cnn.h"', '\\g<0>\n#include "cudnn_widget.h"')
    add_member(folder, "cudnnBackendDescriptorType_t", "CUDNN_BACKEND_OPERATION_WIDGET_DESCRIPTOR = 900")
    add_member(folder, "cudnnBackendAttributeName_t", "CUDNN_ATTR_OPERATION_WIDGET_XDESC = 90000")
    add_member(folder, "cudnnBackendAttributeName_t", "CUDNN_ATTR_OPERATION_WIDGET_TEETH = 90001")
    remove_function(folder / "cudnn_graph.h", "cudnnQueryRuntimeError")
    remove_function(folder / "cudnn_graph.h", "cudnnBackendInitialize")
    return folder
